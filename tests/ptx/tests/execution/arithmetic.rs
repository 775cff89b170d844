//! The corners of each instruction's definition in the PTX ISA manual.

use crate::run;

const NAN: u32 = 0x7fff_ffff;

/// Instructions, and what they leave in `%r`.
const EXAMPLES: &[(&str, u32)] = &[
    ("shl.b32 %r, 1, 32;", 0),
    ("shr.u32 %r, -1, 64;", 0),
    ("shr.u32 %r, -1, 4;", 0x0fff_ffff),
    ("shr.s32 %r, 0x80000000, 200;", !0),
    ("add.s32 %s, 0xffffffff, 3; shr.u32 %r, %s, 1;", 1),
    ("shf.l.wrap.b32 %r, 0x12345678, 0x9abcdef0, 40;", 0xbcde_f012),
    ("shf.l.clamp.b32 %r, 0x12345678, 0x9abcdef0, 40;", 0x1234_5678),
    ("shf.r.wrap.b32 %r, 0x12345678, 0x9abcdef0, 40;", 0xf012_3456),
    ("shf.r.clamp.b32 %r, 0x12345678, 0x9abcdef0, 40;", 0x9abc_def0),
    ("prmt.b32 %r, 0x33221100, 0xf7665544, 0x5f92;", 0x55ff_0022),
    ("lop3.b32 %r, 0xf0f0, 0xcccc, 0xaaaa, 0x1a;", 0x1a1a),
    ("bfe.u32 %r, 0xf2345678, 24, 16;", 0xf2),
    ("bfe.s32 %r, 0xf2345678, 24, 16;", 0xffff_fff2),
    ("bfe.s32 %r, 0x12345678, 0, 4;", 0xffff_fff8),
    ("bfe.s32 %r, -1, 4, 0;", 0),
    ("bfe.s32 %r, 0x80000000, 40, 1;", !0),
    ("bfi.b32 %r, 0xabcd, 0x12345678, 24, 16;", 0xcd34_5678),
    ("bfi.b32 %r, 0xabcd, 0x12345678, 32, 8;", 0x1234_5678),
    ("bfind.u32 %r, 0;", !0),
    ("bfind.s32 %r, -9;", 3),
    ("bfind.shiftamt.u32 %r, 0x100;", 23),
    ("clz.b32 %r, 0;", 32),
    ("clz.b64 %r, 2;", 62),
    ("popc.b32 %r, -2;", 31),
    ("brev.b32 %r, -8;", 0x1fff_ffff),
    ("mul.hi.u32 %r, -1, -1;", 0xffff_fffe),
    ("mul.hi.s32 %r, -2, 3;", !0),
    ("mul.hi.u64 %d, -1, -3; cvt.u32.u64 %r, %d;", 0xffff_fffc),
    ("mul.wide.u32 %d, -1, 3; mov.b64 {%s, %r}, %d;", 2),
    ("mad.wide.s32 %d, -1, 3, 1; mov.b64 {%s, %r}, %d;", !0),
    ("div.s32 %r, -7, 2;", 0xffff_fffd),
    ("div.u32 %r, -7, 2;", 0x7fff_fffc),
    ("rem.u32 %r, -7, 10;", 9),
    ("abs.s32 %r, 0xfffffffb;", 5),
    ("min.u32 %r, -1, 5;", 5),
    ("max.s32 %r, 0xffffffff, 5;", 5),
    ("setp.lt.s32 %p, 0xffffffff, 0; selp.u32 %r, 7, 8, %p;", 7),
    ("mov.pred %p, -1; not.pred %p, %p; mov.u32 %r, 1; @!%p mov.u32 %r, 2;", 2),
    ("mov.b16 %h, -2; mov.b32 %r, {%h, %h};", 0xfffe_fffe),
    ("mov.b32 %s, 0x1fe; cvt.s8.u32 %r, %s;", 0xffff_fffe),
    ("mov.b16 %h, -2; cvt.u32.u16 %r, %h;", 0xfffe),
    ("mov.b32 %s, -5; cvt.sat.u8.s32 %r, %s;", 0),
    ("mov.b32 %s, -5; cvt.sat.s16.u32 %r, %s;", 0x7fff),
    ("st.shared.u8 [shared], 0x80; ld.shared.s8 %r, [shared];", 0xffff_ff80),
    // 2^24 + 3 lies halfway, and goes to the even neighbour.
    ("cvt.rn.f32.u32 %r, 16777219;", 0x4b80_0002),
    ("cvt.rni.s32.f32 %r, 0f40200000;", 2),
    ("cvt.rmi.s32.f32 %r, 0fBF000000;", !0),
    ("cvt.rzi.u32.f32 %r, 0fC0200000;", 0),
    ("cvt.rzi.s32.f32 %r, 0f7F800000;", 0x7fff_ffff),
    ("cvt.rzi.s32.f32 %r, 0f7FC00000;", 0),
    ("cvt.rzi.u64.f32 %d, 0f7FC00000; mov.b64 {%s, %r}, %d;", 0x8000_0000),
    ("cvt.rn.bf16x2.f32 %r, 0f3F808000, 0f3F818000;", 0x3f80_3f82),
    ("cvt.rn.bf16x2.f32 %r, 0fFFC00001, 0f7F7FFFFF;", 0x7fff_7f80),
    ("cvt.rn.f16x2.f32 %r, 0f477FF000, 0fB3000001;", 0x7c00_8001),
    ("mov.b16 %h, 1; cvt.f32.f16 %r, %h;", 0x3380_0000),
    ("min.f32 %r, 0f00000000, 0f80000000;", 0x8000_0000),
    ("max.f32 %r, 0f00000000, 0f80000000;", 0),
    ("max.f32 %r, 0f7FC00000, 0fBF800000;", 0xbf80_0000),
    ("min.f32 %r, 0f3F800000, 0fFFC00000;", 0x3f80_0000),
    ("max.NaN.f32 %r, 0fBF800000, 0fFFC00000;", NAN),
    ("sub.rn.f32 %r, 0f7F800000, 0f7F800000;", NAN),
    ("mul.rn.f32 %r, 0f00800000, 0f3F000000;", 0x0040_0000),
    // Rounded twice, it would be 0.
    ("fma.rn.f32 %r, 0f3F800001, 0f3F800001, 0fBF800002;", 0x2880_0000),
    ("copysign.f32 %r, 0f80000000, 0f3F800000;", 0xbf80_0000),
    ("setp.ne.f32 %p, 0f7FC00000, 0f00000000; selp.u32 %r, 7, 8, %p;", 8),
    ("setp.gtu.f32 %p, 0f7FC00000, 0f00000000; selp.u32 %r, 7, 8, %p;", 7),
    ("setp.num.f32 %p, 0f7FC00000, 0f00000000; selp.u32 %r, 7, 8, %p;", 8),
    ("setp.ge.f32 %p, 0f80000000, 0f00000000; selp.u32 %r, 7, 8, %p;", 7),
    ("cvt.rn.f16x2.e4m3x2 %r, 0xfe01;", 0xdf00_1800),
    ("cvt.rn.f16x2.e4m3x2 %r, 0x80ff;", 0x8000_7fff),
    ("add.rn.f16x2 %r, 0x3c013c00, 0x10001000;", 0x3c02_3c00),
    ("sub.rn.bf16x2 %r, 0x7f804040, 0x7f803f80;", 0x7fff_4000),
    ("mul.rn.bf16x2 %r, 0xbf800001, 0x00007e80;", 0x8000_3c00),
    ("neg.f16x2 %r, 0x00003c00;", 0x8000_bc00),
    // The products lie halfway between two values, and the smallest addend decides.
    ("fma.rn.bf16x2 %r, 0x3f883f88, 0x3f883f88, 0x00018001;", 0x3f91_3f90),
    ("fma.rn.f16 %h, 0x3c20, 0x3c10, 0x0001; cvt.u32.u16 %r, %h;", 0x3c31),
    (
        "and.b32 %s, %t, 1; all: .branchtargets even, odd; brx.idx %s, all;
        even: mov.u32 %r, 2; bra end; odd: mov.u32 %r, 3; end: bar.sync 0;",
        3,
    ),
];

#[test]
fn each_instruction_gives_what_the_manual_says() {
    for &(text, expected) in EXAMPLES {
        assert_eq!(run(text).map(|words| words[63]), Ok(expected), "{text}");
    }
}

#[test]
fn cache_hints_change_no_result() {
    let body = "griddepcontrol.wait; prefetch.global.L2 [%own+4096];
        st.global.cs.u32 [%own], 5; red.relaxed.gpu.global.add.u32 [%own], 2;
        ld.global.nc.L1::no_allocate.L2::128B.u32 %r, [%own];";
    assert_eq!(run(body), Ok([7; 64]));
}
