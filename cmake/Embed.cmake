# Script: writes OUTPUT, a C++ table of the text FILES, keyed by their paths below ROOT.
set(entries "")
foreach(path ${FILES})
  file(READ ${path} content)
  file(RELATIVE_PATH name ${ROOT} ${path})
  string(APPEND entries "{\"${name}\", R\"embedded(${content})embedded\"},\n")
endforeach()
file(WRITE ${OUTPUT} "#include \"ir/support/Embedded.h\"
std::span<const fusec::EmbeddedFile> fusec::embeddedFiles() {
static constexpr EmbeddedFile files[] = {\n${entries}};
return files;
}\n")
