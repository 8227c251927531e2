/* Runs argv[1] as a Lua script, and fires a DTrace probe before and after it. */
#include <stdio.h>

#include "app.h"
#include "lua/lauxlib.h"
#include "lua/lualib.h"

int main(int argc, char **argv) {
    const char *source = argc > 1 ? argv[1] : "";
    lua_State *lua = luaL_newstate();
    luaL_openlibs(lua);

    APP_SCRIPT_START(source);
    int status = luaL_dostring(lua, source);
    APP_SCRIPT_DONE(status);

    if (status)
        fprintf(stderr, "%s\n", lua_tostring(lua, -1));
    lua_close(lua);
    return status;
}
