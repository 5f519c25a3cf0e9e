#include "runtime/report/Page.h"

#include "runtime/report/Text.h"

namespace fusec::page {

constexpr const char *style = R"(
body { font: 15px/1.5 system-ui, sans-serif; color: #1f2328; background: #f6f8fa; margin: 0 }
main { max-width: 1040px; margin: auto; padding: 8px 20px 40px }
h1 { overflow-wrap: anywhere }
h2 { margin-top: 1.8em }
svg, .table { display: block; margin: 12px 0; border: 1px solid #d8dee4; border-radius: 6px }
svg { width: 100%; height: auto }
.table { overflow: auto; max-height: 80vh; background: #fff }
table { border-collapse: collapse; width: 100%; font-size: 13px; font-variant-numeric: tabular-nums }
th { position: sticky; top: 0; background: #eaeef2 }
th, td { padding: 3px 8px; text-align: left; white-space: nowrap }
tr:nth-child(odd) td { background: #f6f8fa }
.r { text-align: right }
p { color: #59636e; font-size: 13px; margin: 4px 0 }
summary { cursor: pointer; font-size: 13px }
)";

std::string escape(std::string_view text) {
  std::string escaped;
  for (char c : text) {
    if (std::string_view("&<>\"'").find(c) != std::string_view::npos)
      escaped += formatted("&#{};", static_cast<int>(c));
    else // XML has no way to write the other control characters.
      escaped += c != '\n' && static_cast<unsigned char>(c) < ' ' ? ' ' : c;
  }
  return escaped;
}

std::string paragraph(const std::string &text) { return "<p>" + escape(text) + "</p>\n"; }

std::string tableBody(const Table &table) {
  std::string html = "<div class=\"table\"><table>\n";
  for (const std::vector<std::string> &row : table.rows) {
    html += "<tr>";
    for (size_t i = 0; i < row.size(); ++i)
      html += formatted("<{0}{1}>{2}</{0}>", &row == table.rows.data() ? "th" : "td",
                        table.alignments[i] == 'r' ? " class=\"r\"" : "", escape(row[i]));
    html += "</tr>\n";
  }
  html += "</table></div>\n";
  for (const std::string &note : table.notes)
    html += paragraph(note);
  return html;
}

std::string section(const std::string &title, const std::string &body, const std::string &note) {
  if (body.empty())
    return "";
  return formatted("<h2>{}</h2>\n{}{}", escape(title), body, note.empty() ? "" : paragraph(note));
}

std::string section(const Table &table) {
  return section(table.title, table.rows.size() > 1 ? tableBody(table) : "");
}

std::string document(const std::string &title, const std::string &body) {
  return formatted("<!DOCTYPE html>\n<html lang=\"en\">\n<meta charset=\"utf-8\">\n"
                   "<meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\n"
                   "<title>{0}</title>\n<style>{1}</style>\n"
                   "<main>\n<h1>{0}</h1>\n{2}</main>\n</html>\n",
                   escape(title), style, body);
}

std::string plainText(const Table &table) {
  std::string text = table.title + ":\n" + formatTable(table.rows, table.alignments, 2);
  for (const std::string &note : table.notes)
    text += "  " + note + "\n";
  return text;
}

} // namespace fusec::page
