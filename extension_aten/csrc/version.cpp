// Support file: `opwright update` replaces it, unless you have edited it.
// Embeds the torch version in the library. The Python package checks it before loading the library.

extern "C" [[gnu::used, gnu::visibility("default")]] const char extension_aten_version_stamp[] =
    "built with torch " EXTENSION_ATEN_TORCH_VERSION;
