extern int host_value;

int get_plugin_value(void) { return host_value + 1; }
