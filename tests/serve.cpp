// Serves a scripted model without Python: serve MODEL INPUTS OUTPUT LIBRARY...
#include <torch/csrc/jit/serialization/import.h>
#include <torch/csrc/jit/serialization/pickle.h>

#include <dlfcn.h>
#include <fstream>
#include <iostream>
#include <iterator>

int main(int argc, char** argv) {
    if (argc < 5) {
        std::cerr << "usage: serve MODEL INPUTS OUTPUT LIBRARY...\n";
        return 2;
    }
    for (int library = 4; library < argc; ++library) {
        if (dlopen(argv[library], RTLD_NOW) == nullptr) {
            std::cerr << dlerror() << '\n';
            return 1;
        }
    }
    try {
        c10::InferenceMode inference;
        torch::jit::Module model = torch::jit::load(argv[1]);
        std::ifstream file(argv[2], std::ios::binary);
        std::vector<char> pickled(std::istreambuf_iterator<char>(file), {});
        c10::IValue inputs = torch::jit::pickle_load(pickled);
        c10::IValue output = model.forward(inputs.toTupleRef().elements().vec());
        pickled = torch::jit::pickle_save(output);
        std::ofstream(argv[3], std::ios::binary).write(pickled.data(), pickled.size());
    } catch (const std::exception& error) {
        std::cerr << error.what() << '\n';
        return 1;
    }
}
