provider sample {
    probe value(int number);
};
