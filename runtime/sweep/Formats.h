// Records as files, and the messages between a sweep and workers in other processes.
#pragma once

#include "runtime/data/Dataset.h"
#include "runtime/sweep/Wave.h"

namespace fusec::sweep {

std::string printRecord(const Record &record);
/// Nothing if it is damaged. Throws an Error if it is of a newer version.
std::optional<Record> parseRecord(const std::string &text, const std::string &path);

// A message is JSON, then a zero byte and the bytes that the JSON points into. Only one version of
// fusec reads it. Unpacking one with an "error" throws that.

std::string pack(const Dataset &data);
std::string pack(const Wave &wave);
std::string pack(const Delivery &delivery);
Dataset unpackDataset(std::string_view message);
Wave unpackWave(std::string_view message);
Delivery unpackDelivery(std::string_view message);

/// A cluster's first message.
struct Greeting {
  std::string kind, description; ///< See WorkerPool.
  int workers = 0;
};
Greeting unpackGreeting(std::string_view message);

} // namespace fusec::sweep
