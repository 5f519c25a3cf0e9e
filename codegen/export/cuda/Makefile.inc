# The kernels were planned for this architecture.
NVCC ?= nvcc
NVCCFLAGS = @FLAGS@ -Xcompiler -fPIC

example: example.o libmodel.a
	$(NVCC) $(NVCCFLAGS) -o $@ $^ -lm

libmodel.a: model.o train_step.o predict.o
	$(AR) rcs $@ $^

example.o model.o: model.h

%.o: %.cu
	$(NVCC) $(NVCCFLAGS) -c -o $@ $<
