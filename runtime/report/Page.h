// The pieces of reports: tables for the terminal and for HTML.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace fusec::page {

/// The terminal and the page show the same tables.
struct Table {
  std::string title;
  std::string alignments;                     ///< As for formatTable().
  std::vector<std::vector<std::string>> rows; ///< The headings first; they may be all there is.
  std::vector<std::string> notes;
};

/// With its title and notes.
std::string plainText(const Table &table);

/// Text that stays text in HTML and XML.
std::string escape(std::string_view text);

// These return HTML. A `body` is HTML, and every other string is text.

std::string paragraph(const std::string &text);
std::string tableBody(const Table &table);
/// Nothing, if there is no body.
std::string section(const std::string &title, const std::string &body,
                    const std::string &note = "");
std::string section(const Table &table);
/// A whole file, which needs nothing else.
std::string document(const std::string &title, const std::string &body);

} // namespace fusec::page
