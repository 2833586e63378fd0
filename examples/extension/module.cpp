// An empty Python module. Importing it loads the library, which registers the operator.
#include <Python.h>

PyMODINIT_FUNC PyInit_distance() {
  static PyModuleDef definition{PyModuleDef_HEAD_INIT, "distance"};
  return PyModule_Create(&definition);
}
