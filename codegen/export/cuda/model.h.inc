/* A network that trains and predicts on an NVIDIA GPU.
 *
 * Images are floats in 0..1, as [count][channel][row][column]. Arrays may be in the host's memory
 * or the device's. A function returns NULL on success, or else a message, which stays valid until
 * the thread's next call. A model belongs to the device that was current when it was created, and
 * to one thread at a time. Its work goes to the default stream. */
#ifndef MODEL_H
#define MODEL_H

#ifdef __cplusplus
extern "C" {
#endif

enum {
  MODEL_IMAGE = @IMAGE@, /* Floats in one image. */
  MODEL_CLASSES = @CLASSES@,
  MODEL_BATCH = @BATCH@,
  MODEL_EPOCHS = @EPOCHS@
};

typedef struct Model Model;

/* `seed` decides the first weights, dropout and augmentation. */
const char *model_create(Model **model, unsigned seed);
void model_destroy(Model *model);

/* The parameters and running statistics, as float32 safetensors. */
const char *model_load(Model *model, const char *path);
const char *model_save(Model *model, const char *path);

/* The schedule's rate for a step, counted from 0, of a run of `total_steps`. */
float model_learning_rate(long step, long total_steps);

/* One step on 1 to MODEL_BATCH samples, with labels below MODEL_CLASSES. `loss`, on the host,
 * receives their mean loss. If it is NULL, the call does not wait for the device. */
const char *model_train_step(Model *model, const float *images, const int *labels, int count,
                             float learning_rate, float *loss);

/* Writes the scores before softmax, as [count][MODEL_CLASSES], for any number of images. */
const char *model_predict(Model *model, const float *images, long count, float *logits);

#ifdef __cplusplus
}
#endif
#endif
