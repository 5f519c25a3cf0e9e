# A project of someone who uses the installed library.
cmake_minimum_required(VERSION 3.22)
project(consumer LANGUAGES CXX)

# A release serves those who ask for an earlier one, as later releases must serve 0.1.
find_package(fusec 0.0 REQUIRED)
find_package(fusec 0.1 REQUIRED)
add_executable(consumer Consumer.cpp)
target_link_libraries(consumer PRIVATE fusec::runtime)
