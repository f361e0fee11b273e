/* For libraries that are only a name and a list of dependencies. */
typedef int nothing;
