provider app {
    probe script__start(const char *source);
    probe script__done(int status);
};
