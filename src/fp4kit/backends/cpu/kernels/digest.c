// Which sources the library was built from. sources.py defines the digest, and the build passes it in.
#include "interface.h"

EXPORT const uint64_t fp4kit_source_digest = SOURCE_DIGEST;
