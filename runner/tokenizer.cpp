#include "tokenizer.h"

#include <unicode/normalizer2.h>

#include <algorithm>
#include <sstream>
#include <stdexcept>

namespace {

std::string read_hex(std::istream& fields) {
  std::string hex, bytes;
  fields >> hex;
  for (size_t at = 0; at + 1 < hex.size(); at += 2) {
    bytes += static_cast<char>(std::stoi(hex.substr(at, 2), nullptr, 16));
  }
  return bytes;
}

icu::UnicodeString unicode(std::string_view bytes) {
  return icu::UnicodeString::fromUTF8({bytes.data(), static_cast<int32_t>(bytes.size())});
}

std::string utf8(const icu::UnicodeString& text) {
  std::string bytes;
  return text.toUTF8String(bytes);
}

void check(UErrorCode status, const std::string& doing) {
  if (U_FAILURE(status)) {
    throw std::runtime_error("ICU failed at " + doing + ": " + u_errorName(status) +
                             ". Run this model with distq generate.");
  }
}

}  // namespace

Tokenizer::Tokenizer(const std::string& tables) {
  std::istringstream lines(tables);
  for (std::string line, keyword; std::getline(lines, line);) {
    std::istringstream fields(line);
    fields >> keyword;
    int id = 0, left = 0, right = 0;
    if (keyword == "token" && fields >> id) {
      ids_[bytes_[id] = read_hex(fields)] = id;
    } else if (keyword == "merge" && fields >> left >> right >> id) {
      merges_.insert({{left, right}, {merges_.size(), id}});
    } else if (keyword == "added" && fields >> id) {
      bytes_[id] = read_hex(fields);
      added_.push_back(id);
    } else if (keyword == "start" && fields >> id) {
      start_.push_back(id);
    } else if (keyword == "end" && fields >> id) {
      ends_.insert(id);
    } else if (keyword == "split" || keyword == "match") {
      add_splitter(read_hex(fields), keyword == "split");
    } else if (keyword == "chat_before") {
      chat_before_ = read_hex(fields);
    } else if (keyword == "chat_after") {
      chat_after_ = read_hex(fields);
    }
    nfc_ |= keyword == "nfc";
    whole_words_ |= keyword == "whole_words";
  }
  // Of two added tokens that start at one place, the longer wins.
  std::ranges::sort(added_, std::greater{}, [&](int id) { return bytes_[id].size(); });
}

void Tokenizer::add_splitter(const std::string& pattern, bool keeps_gaps) {
  UErrorCode status = U_ZERO_ERROR;
  std::unique_ptr<icu::RegexPattern> made(icu::RegexPattern::compile(unicode(pattern), 0, status));
  check(status, "the tokenizer's pattern " + pattern);
  splitters_.push_back({std::move(made), keeps_gaps});
}

std::vector<int> Tokenizer::encode_prompt(const std::string& prompt, bool chat) const {
  if (utf8(unicode(prompt)) != prompt) {
    throw std::invalid_argument("The prompt is not valid UTF-8. Convert it first.");
  }
  chat = chat && chat_before_;
  const std::string whole = chat ? *chat_before_ + prompt + chat_after_ : prompt;
  const std::string_view text = whole;
  std::vector<int> tokens = chat ? std::vector<int>{} : start_;
  size_t done = 0;
  for (size_t at = 0; at < text.size();) {
    auto starts_here = [&](int id) { return text.substr(at).starts_with(bytes_.at(id)); };
    if (auto added = std::ranges::find_if(added_, starts_here); added != added_.end()) {
      encode_plain(text.substr(done, at - done), tokens);
      tokens.push_back(*added);
      done = at += bytes_.at(*added).size();
    } else {
      ++at;
    }
  }
  encode_plain(text.substr(done), tokens);
  return tokens;
}

void Tokenizer::encode_plain(std::string_view text, std::vector<int>& tokens) const {
  UErrorCode status = U_ZERO_ERROR;
  std::vector<icu::UnicodeString> words = {unicode(text)};
  if (nfc_) words[0] = icu::Normalizer2::getNFCInstance(status)->normalize(words[0], status);
  for (const auto& [pattern, keeps_gaps] : splitters_) {
    std::vector<icu::UnicodeString> finer;
    for (const auto& word : words) {
      std::unique_ptr<icu::RegexMatcher> matcher(pattern->matcher(word, status));
      check(status, "splitting the prompt");
      int32_t done = 0;
      for (; matcher->find(status); done = matcher->end(status)) {
        if (keeps_gaps) finer.emplace_back(word, done, matcher->start(status) - done);
        finer.push_back(matcher->group(status));
      }
      if (keeps_gaps) finer.emplace_back(word, done);
    }
    words = std::move(finer);
  }
  check(status, "splitting the prompt");
  for (const auto& word : words) encode_word(utf8(word), tokens);
}

void Tokenizer::encode_word(const std::string& word, std::vector<int>& tokens) const {
  if (whole_words_ && ids_.contains(word)) return tokens.push_back(ids_.at(word));
  std::vector<int> parts;
  for (char byte : word) {
    // Some vocabularies lack rare bytes, which the tokenizers library then skips.
    if (auto found = ids_.find({byte}); found != ids_.end()) parts.push_back(found->second);
  }
  while (true) {
    const Merge* best = nullptr;
    size_t where = 0;
    for (size_t at = 0; at + 1 < parts.size(); ++at) {
      auto found = merges_.find({parts[at], parts[at + 1]});
      if (found != merges_.end() && (!best || found->second.rank < best->rank)) {
        best = &found->second;
        where = at;
      }
    }
    if (!best) break;
    parts[where] = best->result;
    parts.erase(parts.begin() + where + 1);
  }
  tokens.insert(tokens.end(), parts.begin(), parts.end());
}

std::string Tokenizer::bytes_of(int token) const {
  auto found = bytes_.find(token);
  return found == bytes_.end() ? "" : found->second;
}

std::string take_whole_characters(std::string& pending) {
  size_t held = 0;
  for (size_t back = 1; back <= std::min<size_t>(3, pending.size()); ++back) {
    auto byte = static_cast<uint8_t>(pending[pending.size() - back]);
    if (U8_IS_TRAIL(byte)) continue;
    if (static_cast<size_t>(U8_COUNT_TRAIL_BYTES(byte)) >= back) held = back;
    break;
  }
  std::string whole = utf8(unicode(std::string_view(pending).substr(0, pending.size() - held)));
  pending.erase(0, pending.size() - held);
  return whole;
}
