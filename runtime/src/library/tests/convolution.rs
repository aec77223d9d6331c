//! Convolution over ranks, windows, groups and methods.

use super::*;

const BYTES: [DType; 2] = [DType::U8, DType::I8];

#[derive(Clone, Debug)]
struct Case {
    images: usize,
    axes: Vec<ConvAxis>,
    /// Of the input and the output, in one group.
    channels: [usize; 2],
    groups: usize,
    dtypes: [DType; 2],
    method: ConvMethod,
    is_packed: bool,
}

fn axis(input: usize, taps: usize, stride: usize, dilation: usize, pads: [usize; 2]) -> ConvAxis {
    let reach = (taps - 1) * dilation + 1;
    let output = (input + pads[0] + pads[1]).checked_sub(reach).map_or(0, |slack| slack / stride + 1);
    ConvAxis { input, output, taps, stride, dilation, pad_before: pads[0] }
}

/// The input pixel under a tap of an output pixel, both counted in row-major order.
fn input_pixel(axes: &[ConvAxis], mut row: usize, mut tap: usize) -> Option<usize> {
    let (mut pixel, mut step) = (0, 1);
    for axis in axes.iter().rev() {
        let at =
            (row % axis.output * axis.stride + tap % axis.taps * axis.dilation).checked_sub(axis.pad_before);
        pixel += step * at.filter(|&at| at < axis.input)?;
        (row, tap, step) = (row / axis.output, tap / axis.taps, step * axis.input);
    }
    Some(pixel + step * row)
}

/// The filter is `[out_channels, channels, taps..]`, as models store it. Returns the methods used.
fn check_case(case: &Case, random: &mut Random) -> Vec<&'static str> {
    check_case_on(case, random, |random, precision, dtype, len| random.data_for(precision, dtype, len))
}

fn check_case_on(
    case: &Case,
    random: &mut Random,
    draw: impl Fn(&mut Random, Precision, DType, usize) -> Data,
) -> Vec<&'static str> {
    let &Case { images, ref axes, channels: [c, o], groups, .. } = case;
    let product = |size: fn(&ConvAxis) -> usize| axes.iter().map(size).product::<usize>();
    let (taps, rows, cols) = (product(|axis| axis.taps), images * product(|axis| axis.output), groups * o);
    let precision = if let ConvMethod::Direct(precision) = case.method { precision } else { Precision::Full };
    let x = draw(random, precision, case.dtypes[0], images * product(|axis| axis.input) * groups * c);
    let w = draw(random, precision, case.dtypes[1], cols * c * taps);
    let mut expected = vec![0.0; rows * cols];
    for (row, tap) in (0..rows * taps).map(|index| (index / taps, index % taps)) {
        let Some(pixel) = input_pixel(axes, row, tap) else { continue };
        for col in 0..cols {
            let x = &x.values[(pixel * groups + col / o) * c..][..c];
            expected[row * cols + col] +=
                (0..c).map(|i| x[i] * w.values[(col * c + i) * taps + tap]).sum::<f64>();
        }
    }
    let tap_strides =
        std::array::from_fn(|i| axes.iter().skip(i + 1).map(|axis| axis.taps as isize).product());
    let source = FilterSource { first_tap: w.matrix([(c * taps) as isize, taps as isize]), tap_strides };
    let shape = ConvShape { images, axes, channels: groups * c, out_channels: cols, groups };
    let strides = random.pick(&[None, Some([cols, 1]), Some([1, rows])]);
    let methods = Mutex::new(Vec::new());
    check(case, &expected, 4e-6 * ((taps * c) as f64).sqrt(), |library| {
        let method = match case.method {
            ConvMethod::Direct(wanted) => ConvMethod::Direct(precision_on(library, wanted)),
            other => other,
        };
        // SAFETY: the operands were made with these sizes and strides.
        let packed = case.is_packed.then(|| unsafe { library.pack_filter(&shape, source, method) }.unwrap());
        methods.lock().unwrap().extend(packed.as_ref().map(PackedFilter::method));
        let filter = packed.as_ref().map_or(Filter::Strided(source, method), Filter::Packed);
        let (x, x_dtype) = (x.words.as_ptr().cast(), x.dtype);
        // SAFETY: likewise.
        let call = |out: Destination<'_>| unsafe {
            library.convolution(&Convolution { shape, x, x_dtype, filter, out })
        };
        let words = match strides {
            Some(strides) => through_memory(rows, cols, strides, call),
            None => through_epilogue(rows, cols, call),
        };
        let sum = |word: f32| if x_dtype.is_float() { word.into() } else { f64::from(word.to_bits() as i32) };
        words.into_iter().map(sum).collect()
    });
    let mut methods = methods.into_inner().unwrap();
    methods.dedup();
    methods
}

#[test]
fn random_windows_and_groups() {
    let mut random = Random(7);
    for _ in 0..360 {
        let rank = random.pick(&[1, 2, 2, 3]);
        let mut random_axis = |_| {
            let (input, taps) = (random.below([40, 14, 7][rank - 1]), random.pick(&[1, 1, 2, 3, 3, 5]));
            let pads = random.pick(&[[0, 0], [0, 0], [1, 1], [0, 2], [4, 1]]);
            axis(input, taps, random.pick(&[1, 1, 2, 3]), random.pick(&[1, 1, 2]), pads)
        };
        let axes = (0..rank).map(&mut random_axis).collect();
        let (groups, channels) = random.pick(&[
            (1, [3, 20]),
            (1, [17, 5]),
            (1, [0, 2]),
            (3, [2, 4]),
            (3, [1, 1]),
            (4, [1, 1]),
            (11, [1, 1]),
            (19, [1, 1]),
            (40, [1, 1]),
            (5, [1, 2]),
        ]);
        let kinds: &[DType] = if random.below(3) == 0 { &BYTES } else { &FLOATS };
        let (images, dtypes) = (random.pick(&[0, 1, 1, 1, 2]), [(); 2].map(|()| random.pick(kinds)));
        let is_depthwise = groups >= 4 && channels == [1, 1] && dtypes[0].is_float();
        let method = if is_depthwise { ConvMethod::Depthwise } else { ConvMethod::Direct(Precision::Full) };
        let is_packed = random.pick(&[false, true]);
        check_case(&Case { images, axes, channels, groups, dtypes, method, is_packed }, &mut random);
    }
}

#[test]
fn each_method_gives_the_definition() {
    use {ConvMethod::*, DType::*, Precision::*};
    let same = |size| axis(size, 3, 1, 1, [1, 1]);
    let cases = [
        (1, [same(23), same(26)], [35, 70], 1, F32, Winograd { tile: 4 }, "winograd 4x4"),
        (
            2,
            [axis(12, 3, 1, 1, [0, 2]), axis(14, 3, 1, 1, [0, 0])],
            [48, 33],
            1,
            F16,
            Winograd { tile: 4 },
            "winograd 4x4",
        ),
        (1, [same(6), same(7)], [100, 130], 1, F32, Winograd { tile: 2 }, "winograd 2x2"),
        (1, [same(12), same(12)], [48, 48], 1, F32, Direct(Full), "direct"),
        (1, [axis(40, 7, 2, 1, [3, 3]); 2], [3, 64], 1, F32, Direct(Full), "direct"),
        (1, [axis(40, 7, 2, 1, [3, 3]); 2], [3, 64], 1, F32, Direct(Bf16), "direct"),
        (2, [axis(15, 1, 1, 1, [0, 0]); 2], [33, 20], 2, F32, Direct(Bf16), "direct"),
        (1, [axis(9, 3, 2, 1, [1, 0]); 2], [5, 20], 3, F16, Direct(Bf16), "direct"),
        (2, [axis(15, 1, 1, 1, [0, 0]); 2], [24, 20], 2, F32, Direct(Full), "direct"),
        (1, [same(30), same(30)], [1, 1], 72, F32, Depthwise, "depthwise"),
    ];
    let mut random = Random(8);
    for (images, axes, channels, groups, dtype, method, name) in cases {
        let case = Case {
            images,
            axes: axes.to_vec(),
            channels,
            groups,
            dtypes: [dtype; 2],
            method,
            is_packed: true,
        };
        assert_eq!(check_case(&case, &mut random), [name], "{case:?}");
    }
}

#[test]
fn bytes_are_exact_by_each_method() {
    let mut random = Random(10);
    let pairs = BYTES.into_iter().flat_map(|x| BYTES.map(|weights| [x, weights]));
    let methods = [
        ConvMethod::Direct(Precision::Full),
        ConvMethod::Winograd { tile: 2 },
        ConvMethod::Winograd { tile: 4 },
    ];
    // Mostly small weights, so that x86 without VNNI keeps the few wide pairs aside.
    let mostly_small = |random: &mut Random, _, dtype: DType, len: usize| {
        let middle = if dtype == DType::U8 { 128.0 } else { 0.0 };
        let value = |at: usize| middle + if at % 997 < 10 { 127.0 } else { random.below(101) as f32 - 50.0 };
        Data::new(dtype, &(0..len).map(value).collect::<Vec<_>>())
    };
    for (dtypes, method) in pairs.flat_map(|dtypes| methods.map(|method| (dtypes, method))) {
        for (images, sizes, pads, channels) in [(2, [9, 14], [1, 1], [33, 70]), (1, [5, 4], [0, 2], [32, 9])]
        {
            let axes = sizes.map(|size| axis(size, 3, 1, 1, pads)).to_vec();
            let case = Case { images, axes, channels, groups: 1, dtypes, method, is_packed: true };
            check_case(&case, &mut random);
            check_case_on(&case, &mut random, mostly_small);
        }
    }
}

#[test]
fn winograd_on_the_largest_bytes_takes_a_tile_that_cannot_overflow() {
    let largest = |_: &mut Random, _, dtype: DType, len: usize| {
        Data::new(dtype, &vec![if dtype == DType::U8 { 255.0 } else { -128.0 }; len])
    };
    let cases = [
        (DType::I8, 113, "winograd 4x4"),
        (DType::I8, 114, "winograd 2x2"),
        (DType::U8, 57, "winograd 4x4"),
        (DType::U8, 58, "winograd 2x2"),
        (DType::U8, 913, "winograd 2x2"),
        (DType::U8, 914, "direct"),
    ];
    for (weights, channels, name) in cases {
        let case = Case {
            images: 1,
            axes: vec![axis(4, 3, 1, 1, [1, 1]); 2],
            channels: [channels, 2],
            groups: 1,
            dtypes: [DType::U8, weights],
            method: ConvMethod::Winograd { tile: 4 },
            is_packed: true,
        };
        assert_eq!(check_case_on(&case, &mut Random(11), largest), [name], "{case:?}");
    }
}

#[test]
fn depthwise_lines_of_every_kind() {
    let mut random = Random(9);
    for (taps, stride, dilation) in
        [(3, 1, 1), (3, 2, 1), (5, 1, 1), (5, 2, 1), (7, 1, 1), (7, 2, 1), (3, 1, 3)]
    {
        // Tiles that meet both borders, one, and none; and an image that is shared out by channels.
        for (size, groups, pad) in [([3, 4], 16, 9), ([5, 45], 21, taps / 2), ([7, 7], 530, taps / 2)] {
            let axes = size.map(|size| axis(size, taps, stride, dilation, [pad; 2])).to_vec();
            let dtypes = [DType::F32; 2];
            let case = Case {
                images: 2,
                axes,
                channels: [1, 1],
                groups,
                dtypes,
                method: ConvMethod::Depthwise,
                is_packed: true,
            };
            assert_eq!(check_case(&case, &mut random), ["depthwise"], "{case:?}");
        }
    }
}

#[test]
fn winograd_is_not_used_on_a_weight_that_is_not_finite() {
    for (tile, tap) in [2, 4].into_iter().flat_map(|tile| (0..9).map(move |tap| (tile, tap))) {
        let axes = [axis(6, 3, 1, 1, [1, 1]); 2];
        let shape = ConvShape { images: 1, axes: &axes, channels: 128, out_channels: 128, groups: 1 };
        let method = |weight: f32| {
            let mut weights = vec![0.5; 128 * 128 * 9];
            weights[9 * 1000 + tap] = weight;
            let weights = Data::new(DType::F32, &weights);
            let source = FilterSource { first_tap: weights.matrix([128 * 9, 9]), tap_strides: [3, 1, 0] };
            // SAFETY: the weights were made with these sizes and strides.
            unsafe { LIBRARIES[0][0].pack_filter(&shape, source, ConvMethod::Winograd { tile }) }
                .unwrap()
                .method()
        };
        assert!(method(0.5).starts_with("winograd"));
        assert_eq!(method(f32::INFINITY), "direct");
    }
}
