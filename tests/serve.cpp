// Serves a scripted model without Python: serve LIBRARY MODEL INPUTS OUTPUT
#include <torch/csrc/jit/serialization/import.h>
#include <torch/csrc/jit/serialization/pickle.h>

#include <dlfcn.h>
#include <fstream>
#include <iostream>
#include <iterator>

int main(int argc, char** argv) {
    if (argc != 5) {
        std::cerr << "usage: serve LIBRARY MODEL INPUTS OUTPUT\n";
        return 2;
    }
    if (dlopen(argv[1], RTLD_NOW) == nullptr) {
        std::cerr << dlerror() << '\n';
        return 1;
    }
    try {
        c10::InferenceMode inference;
        torch::jit::Module model = torch::jit::load(argv[2]);
        std::ifstream file(argv[3], std::ios::binary);
        std::vector<char> pickled(std::istreambuf_iterator<char>(file), {});
        c10::IValue inputs = torch::jit::pickle_load(pickled);
        c10::IValue output = model.forward(inputs.toTupleRef().elements().vec());
        pickled = torch::jit::pickle_save(output);
        std::ofstream(argv[4], std::ios::binary).write(pickled.data(), pickled.size());
    } catch (const std::exception& error) {
        std::cerr << error.what() << '\n';
        return 1;
    }
}
