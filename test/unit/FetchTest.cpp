#include "runtime/data/Fetch.h"

#include "test/unit/DataFiles.h"

#include <thread>

#include <arpa/inet.h>
#include <dlfcn.h>
#include <unistd.h>

namespace fusec::datatest {
namespace {

/// Answers HTTP requests on the loopback interface, by path.
class Server {
public:
  explicit Server(Files responses) : responses(std::move(responses)) {
    sockaddr_in address{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    auto *generic = reinterpret_cast<sockaddr *>(&address);
    socklen_t size = sizeof(address);
    if (bind(listener, generic, size) || listen(listener, 8) ||
        getsockname(listener, generic, &size))
      fail("cannot listen on the loopback interface");
    url = formatted("http://127.0.0.1:{}", ntohs(address.sin_port));
    thread = std::thread([this] { serve(); });
  }

  ~Server() {
    shutdown(listener, SHUT_RDWR);
    thread.join();
    close(listener);
  }

  std::string url;

private:
  void serve() {
    for (int client = 0; (client = accept(listener, nullptr, nullptr)) >= 0; close(client)) {
      std::string request;
      for (char c = 0; !request.ends_with("\r\n\r\n") && recv(client, &c, 1, 0) == 1;)
        request += c;
      auto found = responses.find(request.substr(4, request.find(' ', 4) - 4));
      std::string response =
          found == responses.end() ? "HTTP/1.0 404 Not Found\r\n\r\n" : found->second;
      send(client, response.data(), response.size(), MSG_NOSIGNAL);
    }
  }

  Files responses;
  int listener = socket(AF_INET, SOCK_STREAM, 0);
  std::thread thread;
};

std::string ok(const std::string &body) {
  return formatted("HTTP/1.0 200 OK\r\nContent-Length: {}\r\n\r\n{}", body.size(), body);
}

class Fetch : public testing::Test {
protected:
  void SetUp() override {
    if (!dlopen("libcurl.so.4", RTLD_LAZY))
      GTEST_SKIP() << "libcurl is not installed";
  }

  int fetchFrom(const std::vector<std::string> &mirrors) {
    RemoteSet set{
        "tiny",
        {},
        {{"a.gz", first.size(), sha256(first), sha256("first")}, {"b", 6, sha256("second")}}};
    for (const std::string &mirror : mirrors)
      set.mirrors.push_back(server.url + mirror);
    return fetch(set, folder / "tiny",
                 {[&](const RemoteFile &, uint64_t bytes) { received = bytes; },
                  [&](const std::string &note) { notes += note + "\n"; }});
  }

  ScopedVariable noProxy{"no_proxy", "*"};
  std::string first = gzip("first"), notes;
  uint64_t received = 0;
  Folder folder;
  Server server{{{"/good/a.gz", ok(first)},
                 {"/good/b", "HTTP/1.0 302 Found\r\nLocation: /repacked/b\r\n\r\n"},
                 {"/repacked/a.gz", ok(gzip("first", 0))},
                 {"/repacked/b", ok("second")},
                 {"/half/a.gz", ok(first)},
                 {"/wrong/a.gz", ok(gzip("other"))},
                 {"/cut/a.gz", ok(first).substr(0, 45)},
                 {"/endless/a.gz", ok(std::string(1 << 18, 'x'))}}};
};

TEST_F(Fetch, TriesEachMirrorAndSaysWhyItFailed) {
  EXPECT_EQ(fetchFrom({"/none", "/wrong", "/cut", "/endless", "/good/"}), 2);
  EXPECT_EQ(readFile(folder / "tiny/a.gz"), first);
  EXPECT_EQ(readFile(folder / "tiny/b"), "second");
  EXPECT_EQ(received, 6U);
  for (const char *cause : {"404", "/wrong/a.gz: the checksum", "/cut/a.gz: ", "far more than"})
    EXPECT_THAT(notes, HasSubstr(cause));
}

TEST_F(Fetch, LeavesNothingUnlessAllFilesArrive) {
  EXPECT_THAT(errorOf([&] { fetchFrom({"/half"}); }), HasSubstr("no mirror delivered b"));
  EXPECT_EQ(folder.entryCount(), 0);
}

TEST_F(Fetch, DownloadsOnlyWhatIsMissingOrDamaged) {
  EXPECT_EQ(fetchFrom({"/repacked"}), 2);
  EXPECT_EQ(fetchFrom({"/none"}), 0);
  writeFile(folder / "tiny/b", "damaged");
  EXPECT_EQ(fetchFrom({"/good"}), 1);
  EXPECT_EQ(readFile(folder / "tiny/b"), "second");
}

} // namespace
} // namespace fusec::datatest
