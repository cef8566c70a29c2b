// The TorchScript classes that FBGEMM's saved models hold: `torch.classes.fbgemm.AtomicCounter`, `TensorQueue` and
// `PrunedMapCPU`. Their methods and pickled forms are FBGEMM's, so objects cross both ways.
//
// torch's stable C interface cannot register a class, so this file is compiled against the torch that will load it.
// It needs nothing else, and a C++ server may simply add it to its own sources.
#include <ATen/ops/empty.h>
#include <ATen/ops/scalar_tensor.h>
#include <torch/custom_class.h>
#include <torch/serialize/input-archive.h>
#include <torch/serialize/output-archive.h>

#include <algorithm>
#include <atomic>
#include <charconv>
#include <deque>
#include <mutex>
#include <shared_mutex>
#include <sstream>
#include <unordered_map>

namespace {

using at::Tensor;
using c10::intrusive_ptr;
using c10::make_intrusive;
template <class Value> using Named = std::tuple<std::string, Value>;

class AtomicCounter : public torch::CustomClassHolder {
  public:
    // These two return the value before.
    int64_t increment() { return value.fetch_add(1); }
    int64_t decrement() { return value.fetch_sub(1); }
    void reset() { value = 0; }
    int64_t get() { return value; }
    void set(int64_t given) { value = given; }

    std::tuple<Named<int64_t>> flatten() { return {Named<int64_t>("counter_", value)}; }

    static std::string pickle(const intrusive_ptr<AtomicCounter>& self) { return std::to_string(self->get()); }

    static intrusive_ptr<AtomicCounter> unpickle(std::string text) {
        int64_t number = 0;
        auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
        bool is_number = error == std::errc() && end == text.data() + text.size();
        TORCH_CHECK(is_number, "AtomicCounter: the pickled state must be an integer, but is \"", text, "\"");
        auto counter = make_intrusive<AtomicCounter>();
        counter->set(number);
        return counter;
    }

  private:
    std::atomic<int64_t> value = 0;
};

// First in, first out. An empty queue gives the tensor that it was made with.
class TensorQueue : public torch::CustomClassHolder {
  public:
    using State = c10::Dict<std::string, Tensor>;

    explicit TensorQueue(Tensor when_empty) : when_empty(std::move(when_empty)) {}

    void push(Tensor tensor) {
        std::lock_guard lock(mutex);
        tensors.push_back(std::move(tensor));
    }

    Tensor pop() {
        std::lock_guard lock(mutex);
        if (tensors.empty()) {
            return when_empty;
        }
        Tensor first = std::move(tensors.front());
        tensors.pop_front();
        return first;
    }

    Tensor top() {
        std::lock_guard lock(mutex);
        return tensors.empty() ? when_empty : tensors.front();
    }

    int64_t size() {
        std::lock_guard lock(mutex);
        return tensors.size();
    }

    std::tuple<Named<Tensor>, Named<std::vector<Tensor>>> flatten() {
        return {{"init_tensor", when_empty}, {"queue", contents()}};
    }

    static State pickle(const intrusive_ptr<TensorQueue>& self) {
        std::vector<Tensor> contents = self->contents();
        State state;
        state.insert("init_tensor", self->when_empty);
        state.insert("queue/size", at::scalar_tensor(int64_t(contents.size()), at::kLong));
        for (size_t position = 0; position < contents.size(); ++position) {
            state.insert("queue/" + std::to_string(position), contents[position]);
        }
        return state;
    }

    static intrusive_ptr<TensorQueue> unpickle(State state) {
        auto entry = [&](const std::string& key) {
            TORCH_CHECK(state.contains(key), "TensorQueue: the pickled state lacks \"", key, "\"");
            return state.at(key);
        };
        auto queue = make_intrusive<TensorQueue>(entry("init_tensor"));
        int64_t size = entry("queue/size").item<int64_t>();
        for (int64_t position = 0; position < size; ++position) {
            queue->push(entry("queue/" + std::to_string(position)));
        }
        return queue;
    }

  private:
    std::vector<Tensor> contents() {
        std::lock_guard lock(mutex);
        return {tensors.begin(), tensors.end()};
    }

    const Tensor when_empty;
    std::mutex mutex;
    std::deque<Tensor> tensors;
};

// The elements of a tensor of integers on the CPU.
class Integers {
  public:
    Integers(const char* name, const Tensor& given) {
        bool are_integers = given.scalar_type() == at::kInt || given.scalar_type() == at::kLong;
        TORCH_CHECK(are_integers && given.is_cpu(), "PrunedMapCPU: `", name,
                    "` must be int32 or int64 on the cpu, but is ", given.scalar_type(), " on ", given.device());
        wide = given.to(at::kLong).contiguous();
        data = wide.const_data_ptr<int64_t>();
    }

    int64_t size() const { return wide.numel(); }
    int64_t operator[](int64_t position) const { return data[position]; }

  private:
    Tensor wide;
    const int64_t* data;
};

// Where each table's entries start among `count`, and where the last one's end. Each table has as many bags.
std::vector<int64_t> table_starts(const char* name, const Tensor& given, int64_t tables, int64_t count) {
    Integers offsets(name, given);
    int64_t bags = offsets.size() - 1;
    TORCH_CHECK(tables > 0 && bags >= 0 && bags % tables == 0, "PrunedMapCPU: `", name,
                "` must be one longer than a multiple of the ", tables, " tables, but is ", offsets.size(), " long");
    std::vector<int64_t> starts;
    for (int64_t table = 0; table <= tables; ++table) {
        int64_t position = table * (bags / tables);
        int64_t least = starts.empty() ? 0 : starts.back();
        TORCH_CHECK(least <= offsets[position] && offsets[position] <= count, "PrunedMapCPU: `", name, "[", position,
                    "]` must be from ", least, " to ", count, ", but is ", offsets[position]);
        starts.push_back(offsets[position]);
    }
    return starts;
}

// For each table, the row that each index has after pruning.
class PrunedMapCPU : public torch::CustomClassHolder {
  public:
    // Rows of -1 are left out, and an index keeps the row that it got first.
    void insert(Tensor given_indices, Tensor dense_indices, Tensor offsets, int64_t tables) {
        Integers indices("indices", given_indices);
        Integers rows("dense_indices", dense_indices);
        TORCH_CHECK(rows.size() == indices.size(), "PrunedMapCPU: `dense_indices` must be ", indices.size(),
                    " long, but is ", rows.size(), " long");
        TORCH_CHECK(0 < tables && tables < offsets.numel(), "PrunedMapCPU: `T` must be from 1 to ", offsets.numel() - 1,
                    ", but is ", tables);
        std::vector<int64_t> starts = table_starts("offsets", offsets, tables, indices.size());
        std::unique_lock lock(mutex);
        maps.resize(tables);
        for (int64_t table = 0; table < tables; ++table) {
            for (int64_t position = starts[table]; position < starts[table + 1]; ++position) {
                if (rows[position] != -1) {
                    maps[table].emplace(indices[position], rows[position]);
                }
            }
        }
    }

    // An index that was not inserted gives -1.
    Tensor lookup(Tensor given_indices, Tensor offsets) {
        Integers indices("indices", given_indices);
        std::shared_lock lock(mutex);
        TORCH_CHECK(!maps.empty(), "PrunedMapCPU: the map has no tables yet: call `insert`");
        std::vector<int64_t> starts = table_starts("offsets", offsets, maps.size(), indices.size());
        Tensor result = at::empty(given_indices.sizes(), at::kLong).fill_(-1);
        int64_t* rows = result.data_ptr<int64_t>();
        for (size_t table = 0; table < maps.size(); ++table) {
            for (int64_t position = starts[table]; position < starts[table + 1]; ++position) {
                if (auto found = maps[table].find(indices[position]); found != maps[table].end()) {
                    rows[position] = found->second;
                }
            }
        }
        return result.to(given_indices.scalar_type());
    }

    // An archive of all `[index, row]` pairs, and of where each table's start.
    static std::string pickle(const intrusive_ptr<PrunedMapCPU>& self) {
        std::shared_lock lock(self->mutex);
        std::vector<int64_t> pairs;
        std::vector<int64_t> starts = {0};
        for (const auto& map : self->maps) {
            for (auto [index, row] : map) {
                pairs.insert(pairs.end(), {index, row});
            }
            starts.push_back(pairs.size() / 2);
        }
        torch::serialize::OutputArchive archive(std::make_shared<torch::jit::CompilationUnit>());
        // FBGEMM reads only 32 bits.
        bool is_narrow = std::all_of(pairs.begin(), pairs.end(), [](int64_t number) { return number == int(number); });
        archive.write("values", tensor_of(pairs).view({starts.back(), 2}).to(is_narrow ? at::kInt : at::kLong));
        archive.write("table_offsets", tensor_of(starts));
        std::ostringstream bytes;
        archive.save_to(bytes);
        return bytes.str();
    }

    static intrusive_ptr<PrunedMapCPU> unpickle(std::string bytes) {
        torch::serialize::InputArchive archive;
        archive.load_from(bytes.data(), bytes.size());
        Tensor values;
        Tensor offsets;
        archive.read("values", values);
        archive.read("table_offsets", offsets);
        auto self = make_intrusive<PrunedMapCPU>();
        if (offsets.numel() > 1) {
            self->insert(values.select(1, 0), values.select(1, 1), offsets, offsets.numel() - 1);
        }
        return self;
    }

  private:
    static Tensor tensor_of(const std::vector<int64_t>& numbers) {
        Tensor tensor = at::empty({int64_t(numbers.size())}, at::kLong);
        std::copy(numbers.begin(), numbers.end(), tensor.data_ptr<int64_t>());
        return tensor;
    }

    std::shared_mutex mutex;
    std::vector<std::unordered_map<int64_t, int64_t>> maps;
};

bool register_classes() {
    // An exception from a static initializer would end the process.
    if (torch::getCustomClass("__torch__.torch.classes.fbgemm.AtomicCounter")) {
        return false;
    }
    torch::class_<AtomicCounter>("fbgemm", "AtomicCounter")
        .def(torch::init<>())
        .def("increment", &AtomicCounter::increment)
        .def("decrement", &AtomicCounter::decrement)
        .def("reset", &AtomicCounter::reset)
        .def("get", &AtomicCounter::get)
        .def("set", &AtomicCounter::set)
        .def("__obj_flatten__", &AtomicCounter::flatten)
        .def_pickle([](const intrusive_ptr<AtomicCounter>& self) { return AtomicCounter::pickle(self); },
                    [](std::string text) { return AtomicCounter::unpickle(std::move(text)); });
    torch::class_<TensorQueue>("fbgemm", "TensorQueue")
        .def(torch::init<Tensor>())
        .def("push", &TensorQueue::push)
        .def("pop", &TensorQueue::pop)
        .def("top", &TensorQueue::top)
        .def("size", &TensorQueue::size)
        .def("__obj_flatten__", &TensorQueue::flatten)
        .def_pickle([](const intrusive_ptr<TensorQueue>& self) { return TensorQueue::pickle(self); },
                    [](TensorQueue::State state) { return TensorQueue::unpickle(std::move(state)); });
    torch::class_<PrunedMapCPU>("fbgemm", "PrunedMapCPU")
        .def(torch::init<>())
        .def("insert", &PrunedMapCPU::insert)
        .def("lookup", &PrunedMapCPU::lookup)
        .def_pickle([](const intrusive_ptr<PrunedMapCPU>& self) { return PrunedMapCPU::pickle(self); },
                    [](std::string bytes) { return PrunedMapCPU::unpickle(std::move(bytes)); });
    return true;
}

[[maybe_unused]] const bool are_registered = register_classes();

}  // namespace
