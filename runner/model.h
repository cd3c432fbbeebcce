// The function that `distq export` wrote, and the decoding loop around it.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

class Model {
 public:
  explicit Model(const std::string& file);
  ~Model();

  // Lines of a keyword and its values: the cache's shapes, the context and the tokenizer.
  const std::string& metadata() const;
  // The most tokens of prompt and answer together; 0 if the model states none.
  int context() const;

  // Hands each new token to `take`, until that returns false or there are `max_tokens`.
  void generate(const std::vector<int>& prompt, int max_tokens, float temperature, uint64_t seed,
                const std::function<bool(int)>& take);

 private:
  struct State;  // keeps MLX's headers, which are slow to compile, in one file
  std::unique_ptr<State> state_;
};
