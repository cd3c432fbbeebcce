// Byte-level BPE, from the tables that `distq export` writes. ICU knows the Unicode.
#pragma once

#include <unicode/regex.h>

#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <unordered_map>
#include <utility>
#include <vector>

class Tokenizer {
 public:
  explicit Tokenizer(const std::string& tables);

  // As one user turn, if `chat` is set and the model has a template.
  std::vector<int> encode_prompt(const std::string& text, bool chat) const;
  // Empty for an id that only pads the model's head.
  std::string bytes_of(int token) const;
  bool ends_answer(int token) const { return ends_.contains(token); }

 private:
  struct Splitter {
    std::unique_ptr<icu::RegexPattern> pattern;
    bool keeps_gaps;
  };
  struct Merge {
    size_t rank;
    int result;
  };

  void add_splitter(const std::string& pattern, bool keeps_gaps);
  void encode_plain(std::string_view text, std::vector<int>& tokens) const;
  void encode_word(const std::string& word, std::vector<int>& tokens) const;

  std::unordered_map<std::string, int> ids_;
  std::unordered_map<int, std::string> bytes_;
  std::map<std::pair<int, int>, Merge> merges_;
  std::vector<int> added_, start_;
  std::set<int> ends_;
  std::vector<Splitter> splitters_;
  std::optional<std::string> chat_before_;
  std::string chat_after_;
  bool nfc_ = false, whole_words_ = false;
};

// Takes from `pending` all but an unfinished last character. Invalid bytes become U+FFFD.
std::string take_whole_characters(std::string& pending);
