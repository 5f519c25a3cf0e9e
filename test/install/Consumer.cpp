// usage: consumer MODEL DATA
#include "ir/language/Model.h"
#include "runtime/train/Compile.h"

#include <cstdio>

int main(int argc, char **argv) {
  if (argc != 3)
    return 2;
  fusec::Graph model = fusec::parseModel(fusec::readSource(argv[1]));
  std::puts(fusec::loadDataset(argv[2], fusec::dataRequest(model)).description.c_str());
}
