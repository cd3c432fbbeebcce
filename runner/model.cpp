#include "model.h"

#include <algorithm>
#include <span>
#include <sstream>
#include <stdexcept>

#include "mlx/export.h"
#include "mlx/ops.h"
#include "mlx/random.h"
#include "mlx/transforms.h"

namespace mx = mlx::core;

namespace {

constexpr int kFormatVersion = 1;
constexpr int kCacheStep = 256;
constexpr size_t kPromptChunk = 256;

mx::ImportedFunction import_or_explain(const std::string& file) {
  try {
    return mx::import_function(file);
  } catch (const std::exception& error) {
    throw std::runtime_error("Cannot import " + file + ": " + error.what() +
                             "\nWrite it with distq export, on the MLX that built this program.");
  }
}

mx::Dtype dtype_named(const std::string& name) {
  return name == "float32" ? mx::float32 : name == "float16" ? mx::float16 : mx::bfloat16;
}

}  // namespace

struct Model::State {
  mx::ImportedFunction function;
  std::vector<mx::array> cache = {};
  int context = 0, offset = 0, capacity = 0;

  void make_room(int tokens) {
    if (offset + tokens <= capacity) return;
    int more = (offset + tokens - capacity + kCacheStep - 1) / kCacheStep * kCacheStep;
    for (auto& held : cache) {
      auto blank = mx::zeros({1, held.shape(1), more, held.shape(3)}, held.dtype());
      held = mx::concatenate({held, blank}, 2);
    }
    capacity += more;
  }

  // Returns the logits, unevaluated. tokens: (1, length).
  mx::array forward(const mx::array& tokens) {
    make_room(tokens.shape(1));
    mx::Args arguments = {tokens, mx::array(offset), mx::arange(capacity)};
    // Once nothing else holds the old cache, MLX updates it in place.
    arguments.insert(arguments.end(), cache.begin(), cache.end());
    auto outputs = function(arguments);
    cache.assign(outputs.begin() + 1, outputs.end());
    offset += tokens.shape(1);
    return outputs[0];
  }
};

Model::Model(const std::string& file) : state_(new State{import_or_explain(file)}) {
  std::istringstream lines(metadata());
  std::string keyword, dtype;
  int version = 0, heads = 0, width = 0;
  if (!(lines >> keyword >> version) || keyword != "distq-export") {
    throw std::runtime_error(file + " is another program's function. Write it with distq export.");
  }
  if (version > kFormatVersion) {
    throw std::runtime_error(file + " has a newer format. Build the runner from a newer distq.");
  }
  while (lines >> keyword && keyword == "cache" && lines >> heads >> width >> dtype) {
    state_->cache.push_back(mx::zeros({1, heads, 0, width}, dtype_named(dtype)));
  }
  lines >> state_->context;
}

Model::~Model() = default;

const std::string& Model::metadata() const { return state_->function.metadata(); }

int Model::context() const { return state_->context; }

void Model::generate(const std::vector<int>& prompt, int max_tokens, float temperature,
                     uint64_t seed, const std::function<bool(int)>& take) {
  auto row = [](std::span<const int> tokens) {
    return mx::array(tokens.begin(), {1, static_cast<int>(tokens.size())}, mx::uint32);
  };
  auto after = [&](const mx::array& token) {
    auto logits = mx::astype(state_->forward(token), mx::float32);
    auto chosen = temperature == 0 ? mx::argmax(logits, -1)
                                   : mx::random::categorical(logits / temperature, -1);
    mx::async_eval(chosen);
    return chosen;
  };

  mx::random::seed(seed);
  state_->offset = 0;
  std::span<const int> rest(prompt);
  while (rest.size() > 1) {  // only the cache is evaluated, so these need no logits
    size_t count = std::min(kPromptChunk, rest.size() - 1);
    state_->forward(row(rest.first(count)));
    mx::eval(state_->cache);
    rest = rest.subspan(count);
  }
  auto token = after(row(rest));
  for (int made = 1; made <= max_tokens; ++made) {
    // The next token is under way before this one is read.
    auto next = made < max_tokens ? after(token) : token;
    bool goes_on = take(static_cast<int>(token.item<uint32_t>()));
    token = next;
    if (!goes_on) break;
  }
  mx::eval(token);
}
