#include "tools/fusec/Command.h"

int main(int argc, char **argv) { return fusec::runCommandLine(argc, argv); }
