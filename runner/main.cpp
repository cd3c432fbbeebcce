// Generate from a function that `distq export` wrote, with no Python.
#include <unistd.h>

#include <chrono>
#include <cstdio>
#include <iostream>
#include <iterator>
#include <optional>
#include <sstream>
#include <stdexcept>
#include <string>
#include <utility>

#include "model.h"
#include "tokenizer.h"

namespace {

constexpr char kUsage[] =
    "usage: distq-runner FILE.mlxfn --prompt TEXT [options]\n"
    "  --prompt, -p TEXT       - reads standard input; \\n and \\t are unescaped\n"
    "  --max-tokens N          the most tokens to generate (default: 100)\n"
    "  --temp T                sampling temperature; 0 is greedy (default: 0)\n"
    "  --seed N                for sampling (default: 123)\n"
    "  --ignore-chat-template  continue the prompt as plain text\n"
    "  --print-tokens          list the prompt's and the answer's ids on standard error\n";

struct Options {
  std::string file, prompt;
  int max_tokens = 100, seed = 123;
  float temperature = 0;
  bool chat = true, print_tokens = false, help = false;
};

template <typename Number>
Number number(const std::string& flag, const std::string& text, int least) {
  std::istringstream digits(text);
  Number value;
  if (!(digits >> value) || !digits.eof() || value < least) {
    throw std::invalid_argument(flag + " " + text + " is out of range. Give " +
                                std::to_string(least) + " or more.");
  }
  return value;
}

std::string read_prompt(std::string text) {
  if (text == "-") return {std::istreambuf_iterator<char>(std::cin), {}};
  for (size_t at = 0; at + 1 < text.size(); ++at) {
    if (text[at] == '\\' && (text[at + 1] == 'n' || text[at + 1] == 't')) {
      text.replace(at, 2, text[at + 1] == 'n' ? "\n" : "\t");
    }
  }
  return text;
}

Options parse(int count, char** arguments) {
  Options options;
  for (int at = 1; at < count; ++at) {
    std::string flag = arguments[at];
    std::optional<std::string> joined;
    if (const auto sign = flag.find('='); flag.starts_with("--") && sign != std::string::npos) {
      joined = flag.substr(sign + 1);
      flag.resize(sign);
    }
    auto value = [&]() -> std::string {
      if (joined) return *std::exchange(joined, std::nullopt);
      if (++at == count) throw std::invalid_argument(flag + " needs a value. See --help.");
      return arguments[at];
    };
    if (flag == "--help" || flag == "-h") options.help = true;
    else if (flag == "--prompt" || flag == "-p") options.prompt = read_prompt(value());
    else if (flag == "--max-tokens") options.max_tokens = number<int>(flag, value(), 1);
    else if (flag == "--temp") options.temperature = number<float>(flag, value(), 0);
    else if (flag == "--seed") options.seed = number<int>(flag, value(), 0);
    else if (flag == "--ignore-chat-template") options.chat = false;
    else if (flag == "--print-tokens") options.print_tokens = true;
    else if (options.file.empty() && !flag.starts_with("-")) options.file = flag;
    else throw std::invalid_argument("Unknown argument " + flag + ". See --help.");
    if (joined) throw std::invalid_argument(flag + " takes no value. See --help.");
  }
  if (options.help) return options;
  if (options.file.empty()) throw std::invalid_argument("Give a .mlxfn file. See --help.");
  if (options.prompt.empty()) throw std::invalid_argument("The prompt is empty. Give --prompt.");
  return options;
}

// On a terminal, control codes are spelled out, so that it does not obey the model.
void show(const std::string& text) {
  static const bool terminal = isatty(STDOUT_FILENO);
  for (size_t at = 0; at < text.size(); ++at) {
    auto byte = static_cast<unsigned char>(text[at]);
    bool c1 = byte == 0xc2 && static_cast<unsigned char>(text[at + 1]) < 0xa0;
    bool c0 = (byte < 0x20 && byte != '\n' && byte != '\t') || byte == 0x7f;
    if (terminal && (c0 || c1)) std::printf("\\x%02x", static_cast<unsigned char>(text[at += c1]));
    else std::putchar(byte);
  }
  std::fflush(stdout);
}

void list(const char* title, const std::vector<int>& tokens) {
  std::cerr << title;
  for (int token : tokens) std::cerr << ' ' << token;
  std::cerr << '\n';
}

int room_for(const Model& model, int used, int wanted) {
  if (used == 0) throw std::runtime_error("The prompt has no tokens. Give some text.");
  if (model.context() == 0 || model.context() - used >= wanted) return wanted;
  if (used >= model.context()) {
    throw std::runtime_error("The prompt has " + std::to_string(used) +
                             " tokens, and the model's context holds " +
                             std::to_string(model.context()) + ". Shorten the prompt.");
  }
  std::cerr << "Note: The model's context leaves room for only " << model.context() - used
            << " new tokens.\n";
  return model.context() - used;
}

void run(const Options& options) {
  Model model(options.file);
  const Tokenizer tokenizer(model.metadata());
  const auto prompt = tokenizer.encode_prompt(options.prompt, options.chat);
  const int room = room_for(model, static_cast<int>(prompt.size()), options.max_tokens);

  using Clock = std::chrono::steady_clock;
  Clock::time_point start = Clock::now(), first, last;
  std::vector<int> answer;
  std::string pending;
  model.generate(prompt, room, options.temperature, options.seed, [&](int token) {
    last = Clock::now();
    answer.push_back(token);
    if (answer.size() == 1) first = last;
    if (tokenizer.ends_answer(token)) return false;
    pending += tokenizer.bytes_of(token);
    if (answer.size() == 1 && pending.starts_with(' ')) pending.erase(0, 1);  // as mlx-lm does
    show(take_whole_characters(pending));
    return true;
  });
  show("\n");

  auto rate = [](size_t tokens, std::chrono::duration<double> time) {
    return tokens ? tokens / time.count() : 0.0;
  };
  std::fprintf(stderr, "Prompt: %zu tokens, %.1f tokens per second\n", prompt.size(),
               rate(prompt.size(), first - start));
  std::fprintf(stderr, "Generation: %zu tokens, %.1f tokens per second\n", answer.size(),
               rate(answer.size() - 1, last - first));
  if (options.print_tokens) {
    list("Prompt ids:", prompt);
    list("Answer ids:", answer);
  }
}

}  // namespace

int main(int count, char** arguments) {
  try {
    const Options options = parse(count, arguments);
    if (options.help) std::cout << kUsage;
    else run(options);
    return 0;
  } catch (const std::exception& error) {
    std::cerr << "distq-runner: error: " << error.what() << '\n';
    return dynamic_cast<const std::invalid_argument*>(&error) ? 2 : 1;
  }
}
