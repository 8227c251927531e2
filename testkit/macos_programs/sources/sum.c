#include <stdio.h>

int add_numbers(int, int);

int main(int argc, char **argv) { printf("%d\n", add_numbers(argc, 41)); }
