"""A small program for each feature of the language: its globals, its body and what it shows."""

PROGRAMS = {
    "precedence": (
        "",
        """count(2 + 3 * 4 << 1); count(7 - 2 - 1); count(6 & 3 | 8 ^ 1); count(-2 * -3 % 4);
        if (6 & 1 == 0 or false and false) count(0x1F + 0b101); show(2.5e-1);""",
        [28, 4, 11, 2, 36, 0.25],
    ),
    "short circuits": (
        "fn noisy(n: i16) bool { count(n); return n > 1; }",
        "if (noisy(1) and noisy(2) or noisy(3) or noisy(4)) count(5);",
        [1, 3, 5],
    ),
    "operands are read in order": (
        "var g: i16 = 1; fn bump() i16 { g += 10; return g; }",
        "count(g + bump() + g); var a: i16 = 1; const b = a; a = 2; count(b);",
        [23, 1],
    ),
    "assignments": (
        "",
        """var n: i16 = 5; n += 3; n *= 5; n -= 1; n /= 2; count(n); n %= 7; n <<= 3; n |= 3;
        count(n); n ^= 1; n &= 0xE; n >>= 1; count(n);""",
        [19, 43, 5],
    ),
    "globals start at zero and may come late": (
        "const first = second + 1; const second: i16 = 4; var late: f32;",
        "count(first); show(late);",
        [5, 0],
    ),
    "shadowing": (
        "const n: i16 = 1; fn f(n: i16) i16 { return n * 2; }",
        "count(f(4)); { const n: i16 = 3; count(n); } count(n);",
        [8, 3, 1],
    ),
    "while takes its step after continue": (
        "",
        """var i: i16 = 0;
        while (true) : (i += 1) { if (i == 1) continue; if (i > 3) { break; } count(i); }
        count(i);""",
        [0, 2, 3, 4],
    ),
    "ranges": (
        "var top: i16 = 3;",
        """for (@range(i16, top)) |i| { top = 9; count(i); }
        for (@range(i16, 7, 0, -3)) |v, k| { count(v * 10 + k); }
        for (@range(u16, 2, 2, 1)) |never| { count(-1); }""",
        [0, 1, 2, 70, 41, 12],
    ),
    "for over arrays": (
        "const primes = [3]i16{ 2, 3, 5 }; var halves = [2, 2]f32{ 0.5, 1.5, 2.5, 3.5 };",
        "for (primes) |p, i| { count(p * i); } for (halves) |h| { show(h); }",
        [0, 3, 10, 0.5, 1.5, 2.5, 3.5],
    ),
    "if as a value": (
        "fn sign(x: f32) i16 { return if (x < 0.0) -1 else if (x > 0.0) 1 else 0; }",
        "count(sign(-3.0)); count(sign(0.0)); count(sign(0.1));",
        [-1, 0, 1],
    ),
    "an arm that is ruled out is not checked": (
        "const on = false;",
        """if (on) { nothing(@map(1)); } else count(1);
        switch (@as(i16, 2)) { 1 => missing(), 2, 3 => count(2), else => { absent = 1; } }""",
        [1, 2],
    ),
    "switch": (
        "fn f(n: u16) i16 { return switch (n) { 0 => 10, 1, 2 => 20, else => 30 }; }",
        """for (@range(u16, 5)) |n| {
            switch (n) { 1 => continue, 4 => { break; }, else => {} } count(f(n)); }""",
        [10, 20, 30],
    ),
    "a condition that leaves the function": (
        """fn f(n: i16) void {
            if (n > 1 and switch (n) { else => return }) count(-1);
            if (n == 0) count(0) else if (switch (n) { else => return }) count(-1);
            count(5); }""",
        "f(2); f(1); f(0);",
        [0, 5],
    ),
    "enums": (
        "const Side = enum(u16) { a, b = 7, c, d = 2, e }; var side = Side.c;",
        """count(switch (side) { Side.a, Side.b => 0, Side.c => 1, Side.d, Side.e => 2 });
        count(@as(i16, side)); count(@as(i16, Side.e)); side = @as(Side, 7);
        if (side == Side.b) count(9);""",
        [1, 1, 3, 9],
    ),
    "arrays are row-major values": (
        "var m = @zeros([2, 3]i16);",
        """var i: u32 = 1; m[i, 2] = 7; var copy = m; copy[1, 2] += 1;
        count(@ptrcast([*]i16, &m)[5]); count(copy[i, 2]);
        const fives = @constants([4]i16, 5); count(fives[i]);""",
        [7, 8, 5],
    ),
    "a local array starts afresh in each call": (
        "fn f() i16 { var a = [2]i16{ 1, 2 }; a[0] += a[1]; return a[0]; }",
        "count(f()); count(f());",
        [3, 3],
    ),
    "pointers": (
        """fn swap(a: *i16, b: *i16) void { const t = a.*; a.* = b.*; b.* = t; }
        fn last(p: *const [3]i16) i16 { return p.*[2]; }
        fn fill(p: [*]i16, n: i16) void { for (@range(i16, n)) |i| { p[i] = i + 4; } }""",
        """var row: [3]i16 = @zeros([3]i16); var x: i16 = 1;
        fill(&row, 3); swap(&x, &row[2]); count(x); count(last(&row));""",
        [6, 1],
    ),
    "a pointer chosen at run time": (
        "var a = [1]f32{ 1.0 }; var b = [1]f32{ 2.0 }; var kept: [*]f32 = &a;",
        """for (@range(i16, 2)) |i| { const p = if (i == 0) &b else &a; show(p.*[0]); }
        kept = &b; show(kept[0]);""",
        [2, 1, 2],
    ),
    "memory is little-endian bytes": (
        "var words = [2]u32{ 0x3FC00000, 0x00020001 };",
        """show(@ptrcast([*]f32, &words)[0]); count(@ptrcast([*]i16, &words)[3]);
        if (@bitcast(u32, @bitcast(f32, words[1] | 0x7F800000)) == 0x7F820001) count(1);""",
        [1.5, 2, 1],
    ),
    "structs": (
        """const Pair = struct { k: i16, v: f32 }; var pairs = @zeros([2]Pair);
        fn twice(p: Pair) Pair { return Pair{ .v = p.v * 2.0, .k = p.k + 1 }; }""",
        """pairs[1] = twice(.{ .k = 1, .v = 1.5 }); const p = &pairs[1]; p.*.k += 5;
        count(pairs[1].k); show(pairs[1].v); count(pairs[0].k);
        const t = .{ pairs[1].k, .{ .deep = 4 } }; count(t[0] + t[1].deep);""",
        [7, 3, 0, 11],
    ),
    "a pointer to an item sees an assignment to the whole": (
        """fn f() i16 { var a = [2]i16{ 1, 2 }; const p = &a[1]; a = [2]i16{ 7, 8 }; return p.*; }
        var pair = .{ f(), @as(f32, 2.0) };""",
        "count(pair[0]); pair = .{ f() + 1, 3.0 }; count(pair[0]); show(pair[1]);",
        [8, 9, 3],
    ),
    "joined structs": (
        "const both: comptime_struct = @concat_structs(.{ .a = 1 }, .{ .b = 2 });",
        "count(both.a * 10 + both.b);",
        [12],
    ),
    "casts": (
        "var x: f32 = -2.75; var wide: i32 = 65537;",
        """count(@as(i16, x)); count(@as(i16, wide)); count(@as(i16, x < 0.0));
        show(@as(f32, @as(f16, @as(f32, 2049)))); count(@bitcast(i16, @as(u16, 65535)));""",
        [-2, 1, 1, 2048, -1],
    ),
    "functions run at compile time": (
        """fn squares() [4]i16 {
            var a = @zeros([4]i16); for (@range(i16, 4)) |i| { a[i] = i * i; } return a; }
        const table = squares(); var sized = @zeros([table[3]]f32); var seven: i16;
        comptime { seven = table[2] + 3; @comptime_assert(table[1] == 1, "one"); }""",
        "count(seven); count(squares()[3]); count(comptime table[2]); show(sized[8]);",
        [7, 9, 4, 0],
    ),
    "recursion": (
        """fn fib(n: i16) i16 { if (n < 2) return n; return fib(n - 1) + fib(n - 2); }
        fn even(n: i16) bool { return n == 0 or odd(n - 1); }
        fn odd(n: i16) bool { return n != 0 and even(n - 1); } const known = fib(9);""",
        "count(fib(10)); count(known); if (odd(7)) count(1);",
        [55, 34, 1],
    ),
    "functions and constants as arguments": (
        """fn inc(n: i16) i16 { return n + 1; } const by_pointer: *const fn(i16) i16 = inc;
        inline fn apply(f: fn(i16) i16, comptime times: i16, n: i16) i16 {
            return if (times == 0) n else apply(f, times - 1, f(n)); }""",
        "count(apply(inc, 3, 4)); count(by_pointer(1));",
        [7, 2],
    ),
    "tensor accesses": (
        """var m = [2, 3]f32{ 1.0, 2.0, 3.0, 4.0, 5.0, 6.0 }; var r = @zeros([4]f32); const N = 3;
        const all = @get_dsd(mem1d_dsd, .{ .tensor_access = |i|{4} -> r[N - i] });
        const block = @get_dsd(mem4d_dsd, .{ .tensor_access = |i, j|{2, 2} -> m[j, i + 1] });""",
        "@fmovs(all, block); for (r) |x| { show(x); }",
        [6, 3, 5, 2],
    ),
    "edits of a DSD": (
        """var a = [6]f32{ 1.0, 2.0, 4.0, 8.0, 16.0, 32.0 }; var b = @constants([6]f32, 0.5);
        fn total(d: mem1d_dsd) void { var s: f32 = 0.0; @fadds(&s, s, d); show(s); }
        var d = @get_dsd(mem1d_dsd, .{ .base_address = &a, .extent = 2, .offset = 1 });""",
        """total(d); d = @set_dsd_stride(d, 2); total(d); d = @set_dsd_length(d, 3); total(d);
        total(@increment_dsd_offset(d, -1, f32)); total(@set_dsd_base_addr(d, b));""",
        [6, 10, 42, 21, 1.5],
    ),
    "handles": (
        "const c = @get_color(5); const q = @get_input_queue(3); export var unused: i16 align(8);",
        """count(@as(i16, @get_int(c) + @get_int(q))); if (c != @get_color(4)) count(1);
        count(@get_rectangle().width); count(if (@is_arch("wse2")) 2 else 3);""",
        [8, 1, 1, 2],
    ),
    "names of Python and of the generated code": (
        """var core: i16 = 1; var v1: i16 = 2; const __import__ = "\\"); raise 1 # {0.a}";
        fn yield(lambda: i16, None: i16) i16 { return lambda + None; }""",
        "var memory = yield(core, v1); count(memory);",
        [3],
    ),
}
