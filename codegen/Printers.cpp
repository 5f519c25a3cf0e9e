#include "codegen/Printers.h"
