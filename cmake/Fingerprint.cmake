# Script: writes OUTPUT, a C++ function that returns a hash of the FILES.
set(hashes "")
foreach(path ${FILES})
  file(SHA256 ${path} hash)
  string(APPEND hashes ${hash})
endforeach()
string(SHA256 hash ${hashes})
file(WRITE ${OUTPUT} "namespace fusec {\nconst char *plannerFingerprint() { return \"${hash}\"; }\n}\n")
