#include "passes/Planner.h"
