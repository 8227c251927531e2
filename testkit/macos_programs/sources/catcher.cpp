#include <cstdio>
#include <stdexcept>

void throw_error();

int main() {
    try {
        throw_error();
    } catch (const std::exception &error) {
        std::puts(error.what());
    }
}
