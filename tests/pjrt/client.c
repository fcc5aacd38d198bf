/* A PJRT client in C: it loads the library that its argument names, and compiles and runs StableHLO on another thread.
   The arguments of each function are written as words, after their size and their extensions. */

#include <dlfcn.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef uintptr_t word;
enum { MESSAGE = 1, AWAIT = 8, CREATE = 10, DEVICES = 16, COMPILE = 20, FROM_HOST = 22, EXECUTE = 55, TO_HOST = 70 };
enum { FIRST_FUNCTION = 5, F32 = 11 };

static word (**functions)(word *);
static word args[20];

#define TRY(function, ...) (memcpy(args, (word[20]){sizeof args, 0, __VA_ARGS__}, sizeof args), functions[function](args))
#define CALL(...) (TRY(__VA_ARGS__) ? exit(__LINE__) : (void)0)

static const char SOURCE[] =
    "func.func @main(%x: tensor<3xf32>) -> tensor<3xf32> {\n"
    "  %y = stablehlo.multiply %x, %x : tensor<3xf32>\n"
    "  return %y : tensor<3xf32>\n"
    "}";

static void *run(void *unused) {
  CALL(CREATE, 0);
  word client = args[8];
  CALL(DEVICES, client);
  word device = *(word *)args[3];

  word program[6] = {sizeof program, 0, (word)SOURCE, 30, (word) "mlir", 4};
  word error = TRY(COMPILE, client, (word)program);
  CALL(MESSAGE, error);
  printf("%.*s\n", (int)args[4], (char *)args[3]);
  program[3] = strlen(SOURCE);
  CALL(COMPILE, client, (word)program);
  word executable = args[6];

  float values[] = {1, 2, 3};
  int64_t size = 3;
  CALL(FROM_HOST, client, (word)values, F32, (word)&size, 1, 0, 0, 0, device);
  word operand = args[14], result, *operands = &operand, *results = &result, options[20] = {sizeof options};
  CALL(EXECUTE, executable, (word)options, (word)&operands, 1, 1, (word)&results);
  CALL(TO_HOST, result, 0, (word)values, sizeof values);
  word done = args[6];
  CALL(AWAIT, done);
  printf("%g %g %g\n", values[0], values[1], values[2]);
  return unused;
}

int main(int count, char **words) {
  word *(*get_api)(void) = dlsym(dlopen(words[1], RTLD_NOW | RTLD_LOCAL), "GetPjrtApi");
  if (!get_api() || get_api() != get_api()) return 1;
  functions = (void *)(get_api() + FIRST_FUNCTION);
  pthread_t thread;
  return pthread_create(&thread, NULL, run, NULL) || pthread_join(thread, NULL);
}
