// Support file: `opwright update` replaces it, unless you have edited it.
// A stamp that the Python package reads from the library's file before it loads it.

extern "C" [[gnu::used, gnu::visibility("default")]] const char extension_aten_version_stamp[] =
    "built with torch " EXTENSION_ATEN_TORCH_VERSION;
