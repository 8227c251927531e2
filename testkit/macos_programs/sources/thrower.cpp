#include <cstdio>
#include <stdexcept>

struct Guard {
    ~Guard() { std::puts("unwound"); }
};

void throw_error() {
    Guard guard;
    throw std::runtime_error("caught");
}
