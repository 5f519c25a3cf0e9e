# A header that a release has installed keeps its include path: where it was, and where it is now.
set(moved_headers
    ir/Embedded.h=ir/support/Embedded.h
    ir/Error.h=ir/support/Error.h
    ir/Evaluator.h=ir/language/Evaluator.h
    ir/Expr.h=ir/support/Expr.h
    ir/ExprParser.h=ir/support/ExprParser.h
    ir/Feed.h=ir/support/Feed.h
    ir/Format.h=ir/support/Format.h
    ir/Graph.h=ir/graph/Graph.h
    ir/GraphBuilder.h=ir/graph/GraphBuilder.h
    ir/Index.h=ir/support/Index.h
    ir/Interpreter.h=ir/stage/Interpreter.h
    ir/Kernel.h=ir/kernel/Kernel.h
    ir/Library.h=ir/language/Library.h
    ir/Limits.h=ir/support/Limits.h
    ir/Model.h=ir/language/Model.h
    ir/Ops.h=ir/graph/Ops.h
    ir/Recipe.h=ir/language/Recipe.h
    ir/Stage.h=ir/stage/Stage.h
    ir/Syntax.h=ir/language/Syntax.h
    ir/Target.h=ir/support/Target.h
    ir/Tensor.h=ir/support/Tensor.h
    runtime/Cache.h=runtime/device/Cache.h
    runtime/Ceilings.h=runtime/train/Ceilings.h
    runtime/Compile.h=runtime/train/Compile.h
    runtime/Dataset.h=runtime/data/Dataset.h
    runtime/Device.h=runtime/device/Device.h
    runtime/Elements.h=runtime/files/Elements.h
    runtime/Evaluation.h=runtime/train/Evaluation.h
    runtime/Feeder.h=runtime/train/Feeder.h
    runtime/Fetch.h=runtime/data/Fetch.h
    runtime/Files.h=runtime/files/Files.h
    runtime/Host.h=runtime/device/Host.h
    runtime/LoadedStep.h=runtime/train/LoadedStep.h
    runtime/OperatorKernels.h=runtime/train/OperatorKernels.h
    runtime/Parallel.h=runtime/device/Parallel.h
    runtime/Random.h=runtime/train/Random.h
    runtime/Safetensors.h=runtime/files/Safetensors.h
    runtime/Schedule.h=runtime/train/Schedule.h
    runtime/SharedLibrary.h=runtime/device/SharedLibrary.h
    runtime/StepTimer.h=runtime/train/StepTimer.h
    runtime/Timing.h=runtime/device/Timing.h
    runtime/Trainer.h=runtime/train/Trainer.h
    runtime/Tuner.h=runtime/tune/Tuner.h
    runtime/Verify.h=runtime/verify/Verify.h
    runtime/Weights.h=runtime/train/Weights.h
    runtime/cpu/HostCompiler.h=runtime/device/cpu/HostCompiler.h
    runtime/cpu/ThreadPool.h=runtime/device/cpu/ThreadPool.h
    runtime/cuda/Cuda.h=runtime/device/cuda/Cuda.h
    runtime/cuda/Cupti.h=runtime/device/cuda/Cupti.h
    runtime/cuda/Driver.h=runtime/device/cuda/Driver.h
    runtime/cuda/Libraries.h=runtime/device/cuda/Libraries.h
    runtime/data/Bitmap.h=runtime/data/Readers.h
    runtime/data/Pixels.h=runtime/data/Readers.h)

foreach(move ${moved_headers})
  string(REPLACE "=" ";" paths ${move})
  list(POP_FRONT paths released current)
  file(CONFIGURE OUTPUT moved/${released} CONTENT "#include \"@current@\"\n" @ONLY)
endforeach()
