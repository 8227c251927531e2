"""Builds test programs with pseudo probes, and records their branch samples."""

lazy from pathlib import Path

from testkit import packages
from testkit.branch_samples import record_branch_samples, remove_call_stacks
from testkit.tools import get_llvm_tool, run
from testkit.workloads import SQL_RUNNER

PROBE_FLAGS = ["-O2", "-g", "-fpseudo-probe-for-profiling"]
FRAME_POINTER_FLAGS = ["-fno-omit-frame-pointer", "-mno-omit-leaf-frame-pointer"]
SQL_TEMPLATE = """
create table t(id integer primary key, a, b);
with recursive n(i) as (select 1 union all select i + 1 from n where i < ROW_COUNT)
  insert into t select i, i * 7919 % 1009, printf('%x-%d', i * 31, i % 97) from n;
create index by_a on t(a, b);
select a % 13, count(*), max(b), sum(id) from t group by 1 order by 2 desc;
select count(*) from t x join t y on x.a = y.id where y.b like '%1%';
update t set b = upper(b) || a where id % 3 = 0;
delete from t where a % 5 = 0;
select b from t order by b limit 3;
"""

LUA_SCRIPT = """
local function fib(n) if n < 2 then return n end return fib(n - 1) + fib(n - 2) end
local function tree(depth) return depth == 0 and {} or {tree(depth - 1), tree(depth - 1)} end
local function size(node) return node[1] and 1 + size(node[1]) + size(node[2]) or 1 end
local Point = {}
Point.__index = Point
function Point:plus(other) return setmetatable({x = self.x + other.x, y = self.y + other.y * 0.5}, Point) end

local total = 0
for round = 1, 400 do
  local words, counts, point = {}, {}, setmetatable({x = 0, y = 1}, Point)
  for i = 1, 1500 do words[i] = string.format("%x:%d", i * 7919 % 1009, i % 7) end
  table.sort(words)
  for word in table.concat(words, " "):gmatch("%w+") do counts[word] = (counts[word] or 0) + 1 end
  for i = 1, 4000 do point = point:plus({x = i % 3, y = math.sqrt(i)}) end
  total = total + fib(21) + size(tree(11)) + point.x + counts["1"]
end
print(total)
"""

CONTAINERS_SOURCE = r"""
#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <unordered_map>
#include <vector>

struct Node {
  virtual ~Node() = default;
  virtual long value(long x) const = 0;
};
struct Leaf : Node {
  long weight;
  explicit Leaf(long weight) : weight(weight) {}
  long value(long x) const override { return x % 3 ? x * weight % 1013 : weight; }
};
template <class Operation> struct Pair : Node {
  std::unique_ptr<Node> left, right;
  Pair(std::unique_ptr<Node> left, std::unique_ptr<Node> right) : left(std::move(left)), right(std::move(right)) {}
  long value(long x) const override { return Operation()(left->value(x), right->value(x + 1)) % 9973; }
};
static std::unique_ptr<Node> build_tree(unsigned seed, int depth) {
  if (!depth || seed % 7 == 0) return std::make_unique<Leaf>(seed % 50);
  auto left = build_tree(seed * 5 + 1, depth - 1), right = build_tree(seed * 3 + 2, depth - 1);
  if (seed & 2) return std::make_unique<Pair<std::plus<long>>>(std::move(left), std::move(right));
  return std::make_unique<Pair<std::multiplies<long>>>(std::move(left), std::move(right));
}

__attribute__((noinline)) long sum_digits(long x) { while (x > 9) x = x / 10 + x % 10; return x; }
__attribute__((noinline)) long hash_value(long x) { return sum_digits(x * 3 + 1); }  // a tail call
static int compare(const void *a, const void *b) {
  return hash_value(*(const long *)a) - hash_value(*(const long *)b);
}

int main(int, char **argv) {
  long total = 0;
  for (int round = std::atoi(argv[1]); round; round--) {
    auto tree = build_tree(round * 7 + 1, 6);
    std::map<std::string, long> names;
    std::unordered_map<long, std::vector<long>> groups;
    std::vector<long> values;
    std::function<void(long)> record_value = [&](long x) {
      names[std::to_string(x)] += hash_value(x), groups[x % 17].push_back(x);
    };
    for (long x = 0; x < 60; x++) record_value(values.emplace_back(tree->value(x + round)));
    std::qsort(values.data(), values.size(), sizeof(long), compare);
    std::stable_sort(values.begin(), values.end(), std::greater<>());
    for (auto &[key, group] : groups) std::sort(group.begin(), group.end()), total += group[0] + key;
    total += names.size() + values[0];
  }
  std::printf("%ld\n", total);
}
"""


def format_sql_script(row_count: int) -> str:
    return SQL_TEMPLATE.replace("ROW_COUNT", str(row_count))


def build_sqlite(directory: Path, *flags: str) -> Path:
    source_directory = packages.fetch_sqlite_source()
    (directory / "main.c").write_text(SQL_RUNNER)
    preprocessor_flags = ["-DSQLITE_THREADSAFE=0", "-DSQLITE_OMIT_LOAD_EXTENSION", f"-I{source_directory}"]
    sources = [source_directory / "sqlite3.c", "main.c"]
    run(get_llvm_tool("clang"), *flags, *preprocessor_flags, *sources, "-lm", "-o", "program", cwd=directory)
    return directory / "program"


def build_lua(directory: Path, *flags: str) -> Path:
    all_sources = sorted(packages.fetch_lua_source().glob("l*.c"))
    sources = [path for path in all_sources if path.name not in ("ltests.c", "luac.c")]
    run(get_llvm_tool("clang"), *flags, "-DLUA_USE_POSIX", *sources, "-lm", "-o", directory / "program")
    return directory / "program"


def build_containers(directory: Path, *flags: str) -> Path:
    (directory / "main.cpp").write_text(CONTAINERS_SOURCE)
    run(get_llvm_tool("clang++"), "-std=c++20", *flags, "main.cpp", "-o", "program", cwd=directory)
    return directory / "program"


def record_samples(program: Path, *arguments: str, period: int) -> None:
    """Write `stacks.perf` (with call stacks) and `flat.perf` (without) to the directory of `program`."""
    record_branch_samples([program, *arguments], program.with_name("stacks.perf"), period)
    remove_call_stacks(program.with_name("stacks.perf"), program.with_name("flat.perf"))


def get_sampled_sqlite() -> Path:
    """Return a cached directory that contains SQLite as `program`, and about 160 MB of its samples."""

    def build_and_record(directory: Path) -> None:
        program = build_sqlite(directory, *PROBE_FLAGS, *FRAME_POINTER_FLAGS, "-no-pie")
        record_samples(program, format_sql_script(row_count=6500), period=79)

    return packages.get_cached_directory("sampled-sqlite", build_and_record)


def get_sampled_containers(round_count: int, period: int) -> Path:
    """Return a cached directory that contains a position-independent C++ `program` and its samples."""

    def build_and_record(directory: Path) -> None:
        record_samples(build_containers(directory, *PROBE_FLAGS, *FRAME_POINTER_FLAGS), str(round_count), period=period)

    return packages.get_cached_directory(f"sampled-containers-{round_count}-{period}", build_and_record)


def normalize_profile(profile_path: Path) -> str:
    """Return the profile at `profile_path` as llvm-profdata prints it."""
    return run(get_llvm_tool("llvm-profdata"), "merge", "--sample", "--text", profile_path, "-o", "-").stdout
