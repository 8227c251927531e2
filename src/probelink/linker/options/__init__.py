"""The linker's command line: the option table, its parser, and the settings that the options assign."""
