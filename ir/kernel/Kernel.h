// Level 4: loops bound to hardware, buffers with a memory space, and explicit barriers.
#pragma once

#include "ir/support/Error.h"
#include "ir/support/Expr.h"
#include "ir/support/Target.h"
#include "ir/support/Tensor.h"

namespace fusec {

/// A tensor in the device's memory.
struct Buffer {
  std::string name; ///< A persistent buffer has the same name and size in every module of a model.
  int64_t elements = 0; ///< Words of 32 bits, which may hold two halves. For a Log, per step.
  Role role = Role::Temporary;
  Storage storage;
  int64_t offset = 0; ///< Of a Temporary within the module's workspace, in floats.
  /// For reports, unless it is floats in row-major order: "bf16 [n/8][h][w][c][n%8]".
  std::string layout;
  ElementType type = ElementType::F32; ///< What kernels index it by.
  /// Words beyond those of plain floats, so less than 0 for most halves. A copy of a source has
  /// only such.
  int64_t surplus = 0;
};

struct Statement {
  enum class Kind {
    Comment,   ///< name
    Let,       ///< const name = args[0]
    Registers, ///< type name[extent], private to the thread, with no value yet
    /// type name[extent], at `offset` floats into the block's shared memory. With args, it holds
    /// the partial sums of a ClusterSum: see clusterSum.
    Shared,
    Store,     ///< name[args[0]] = args[1]
    For,       ///< for (name = args[0]; name < args[1]; name += extent) body
    If,        ///< if (args[0]) body; on `true`, just a scope
    Intrinsic, ///< name(args...): one of findIntrinsic()
  };
  enum class Loop { Serial, Unrolled, Vector };

  Kind kind = Kind::Comment;
  std::string name;
  std::vector<Expr> args;
  int64_t extent = 0;
  int64_t offset = 0;
  Loop loop = Loop::Serial;
  std::vector<Statement> body;
  /// Of a Let of `condition ? array[index] : 0.0`: it is one instruction, and never a branch.
  bool predicated = false;
  /// Of an array. A load of a half gives a float, and a store rounds one. Halves in registers are
  /// only written by intrinsics, and an I64 is only a barrier.
  ElementType type = ElementType::F32;
};

/// Calls `visitor` on every statement, each before those in its body.
template <typename Statements, typename Visitor>
void visitStatements(Statements &statements, const Visitor &visitor) {
  for (auto &statement : statements) {
    visitor(statement);
    visitStatements(statement.body, visitor);
  }
}

/// Whether it is a Store that can be written with `+=`.
inline bool accumulates(const Statement &s) {
  return s.kind == Statement::Kind::Store && s.args[1]->prim == Prim::Add &&
         sameExpr(s.args[1]->args[0], load(s.name, {s.args[0]}));
}

/// Whether `e` has the form that a predicated Let needs.
inline bool isGuardedLoad(const Expr &e) {
  return e->prim == Prim::Select && e->args[1]->prim == Prim::Load && sameExpr(e->args[2], real(0));
}

inline bool isLoadOrGuarded(const Expr &e) { return e->prim == Prim::Load || isGuardedLoad(e); }

/// A helper of the prelude that is called for its effect.
struct Intrinsic {
  std::string_view name;
  /// A letter per argument: `a`, the address of a Load; `k`, a constant, passed as a template
  /// argument; `i`, an integer; `f`, a float; `b`, a condition; `s`, a Load of a ClusterSum, whose
  /// method this is.
  std::string_view signature;
};

/// What a ClusterSum is declared with: its blocks, its rows of partial sums, their length, and the
/// mailbox.
inline constexpr Intrinsic clusterSum{"ClusterSum", "kkka"};

/// Null for an unknown name.
const Intrinsic *findIntrinsic(std::string_view name);

/// Every load in a kernel has one index. The Int variables `block` and `thread` are predefined.
///
/// CUDA:  extern "C" __global__ void name(const Feed *feed, int slot, type *argument...)
///        With Target::models > 1 it ends in `long long model_bytes`, and the grid's y counts
///        models.
/// CPU:   extern "C" void name(const Feed *feed, int slot, float *const *arguments, int block,
///                             float *shared)     // 64-byte aligned, private to the thread
struct Kernel {
  std::string name; ///< A C identifier, unique in the module.
  /// What it holds, for reports: "conv", "norm backward", "fc update".
  std::vector<std::string> operators;
  Direction direction = Direction::Forward; ///< The earliest that it holds.
  std::vector<std::string> arguments;       ///< Names of buffers.
  int64_t blocks = 1;                       ///< A multiple of `cluster`.
  int threads = 1;
  int cluster = 1;
  int resident = 1; ///< Blocks that must fit on a multiprocessor, which bounds their registers.
  int64_t sharedBytes = 0; ///< All of it dynamic.
  /// It waits for the kernel before it by itself, so it may be launched with a programmatic
  /// dependency. An ordinary launch is right too.
  bool overlapsPrevious = false;
  int64_t bytes = 0; ///< Of the buffers that it reads, plus those that it writes.
  int64_t flops = 0;
  std::vector<Statement> body;
  /// An earlier kernel whose code it runs on its own arguments. It then has no body.
  std::string sameAs;

  /// What printed CUDA calls its code. For the CPU, its own name is an alias.
  [[nodiscard]] const std::string &function() const { return sameAs.empty() ? name : sameAs; }
};

/// One step: its kernels run in order.
struct Module {
  Target target;
  std::vector<Buffer> buffers;
  int64_t workspaceElements = 0;
  std::vector<Kernel> kernels;
  /// The kernels can also run as the phases of one cooperative kernel that loops over many steps:
  /// they have one size of block, and all the blocks of any of them fit on the device at once.
  bool persistent = false;
  /// So many floats at the start of each block's shared memory then last from phase to phase.
  int64_t keptFloats = 0;
};

/// Of each of a kernel's arguments.
std::vector<ElementType> argumentTypes(const Kernel &kernel, const Module &module);
/// As printed code spells it: "float", "bf16".
inline std::string_view cTypeName(ElementType type) {
  return type == ElementType::F32 ? "float" : typeName(type);
}

/// Its first line.
std::string printStatement(const Statement &statement);
std::string printModule(const Module &module);
Module parseModule(const std::shared_ptr<const SourceFile> &source);
/// Throws an Error that names the first malformed statement.
void verifyModule(const Module &module);

} // namespace fusec
