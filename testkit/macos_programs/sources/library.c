_Thread_local int library_counter = 40;
int library_value = 5;

__attribute__((weak)) int get_weak_value(void) { return 1; }
int call_weak_function(void) { return get_weak_value(); }
int add_numbers(int left, int right) { return left + right; }
