use super::*;
use crate::on_each_device;

/// An operator that picks rows, whose table has `ROWS` of the ids below `ids`, from `start` on.
struct Picker {
    name: &'static str,
    slots: [&'static str; 3],
    start: usize,
    ids: usize,
}

const ROWS: usize = 11;
const GATHER: Picker = Picker { name: "gather", slots: ["X", "Index", "X@GRAD"], start: 0, ids: ROWS };
const EMBEDDING: Picker = Picker { name: "c_embedding", slots: ["W", "Ids", "W@GRAD"], start: 5, ids: 20 };

impl Picker {
    fn desc(&self, suffix: &str) -> OpDesc {
        let desc = OpDesc::new(format!("{}{suffix}", self.name));
        if self.start == 0 {
            desc
        } else {
            desc.attr("start_index", self.start as i64).attr("vocab_size", self.ids as i64)
        }
    }

    fn forward(&self, runtime: &Runtime, table: &Tensor, indices: &Tensor) -> ringops::Result<Tensor> {
        run_op(runtime, &self.desc(""), &[(self.slots[0], table), (self.slots[1], indices)], ["Out"])
            .map(|[out]| out)
    }

    fn backward(
        &self,
        runtime: &Runtime,
        table: &Tensor,
        indices: &Tensor,
        slope: &Tensor,
    ) -> ringops::Result<Tensor> {
        let inputs = [(self.slots[0], table), (self.slots[1], indices), ("Out@GRAD", slope)];
        run_op(runtime, &self.desc("_grad"), &inputs, [self.slots[2]]).map(|[gradient]| gradient)
    }

    fn indices(&self, dtype: DType, count: usize) -> Tensor {
        tensor(dtype, &[count], |position| self.ids as f64 * noise(count, position))
    }

    fn rows(&self, indices: &Tensor) -> Vec<Option<usize>> {
        values(indices)
            .iter()
            .map(|&id| (id as usize).checked_sub(self.start).filter(|&row| row < ROWS))
            .collect()
    }
}

/// Index dtypes, index counts and row widths.
const CASES: [(DType, usize, usize); 6] = [
    (DType::I64, 0, 3),
    (DType::I64, 4, 0),
    (DType::I32, 1, 1),
    (DType::I64, 7, 16),
    (DType::I32, 64, 301),
    (DType::I64, 1500, 6),
];

on_each_device! {
    fn rows_of_every_dtype_are_picked(place) {
        on_ranks(place, 1, |runtime| {
            for (picker, dtype) in NUMBERS.into_iter().flat_map(|dtype| [(GATHER, dtype), (EMBEDDING, dtype)]) {
                for (index_dtype, count, width) in CASES {
                    let table = tensor(dtype, &[ROWS, width], |index| 100.0 * noise(0, index));
                    let indices = picker.indices(index_dtype, count);
                    let (rows, elements) = (picker.rows(&indices), values(&table));
                    let picked = |at: usize| rows[at / width].map_or(0.0, |row| elements[row * width + at % width]);
                    assert_same(&picker.forward(runtime, &table, &indices).unwrap(), &tensor(dtype, &[count, width], picked));
                }
            }
            let dims = |picker: Picker, table, indices| {
                let (table, indices) = (random(DType::F32, table, 0), tensor(DType::I64, indices, |_| 1.0));
                picker.forward(runtime, &table, &indices).unwrap().dims().to_vec()
            };
            assert_eq!(dims(GATHER, &[4, 2, 3], &[5, 1]), [5, 2, 3]);
            assert_eq!(dims(GATHER, &[4], &[]), [0; 0]);
            assert_eq!(dims(EMBEDDING, &[4, 2], &[3, 5]), [3, 5, 2]);
        });
    }

    fn repeated_rows_add_up_in_the_order_of_the_indices(place) {
        on_ranks(place, 1, |runtime| {
            for (picker, dtype) in FLOATS.into_iter().flat_map(|dtype| [(GATHER, dtype), (EMBEDDING, dtype)]) {
                for (index_dtype, count, width) in CASES {
                    let (table, slope) = (random(dtype, &[ROWS, width], 0), random(dtype, &[count, width], 1));
                    let indices = picker.indices(index_dtype, count);
                    let (rows, mut sums) = (picker.rows(&indices), vec![0.0; ROWS * width]);
                    for (at, value) in values(&slope).into_iter().enumerate() {
                        if let Some(row) = rows[at / width] {
                            let sum = &mut sums[row * width + at % width];
                            *sum = step(dtype, *sum + value);
                        }
                    }
                    let gradient = picker.backward(runtime, &table, &indices, &slope).unwrap();
                    assert_same(&gradient, &tensor(dtype, &[ROWS, width], |index| sums[index]));
                }
            }
            for picker in [GATHER, EMBEDDING] {
                let (table, weights) = (random(DType::F64, &[ROWS, 2], 0), random(DType::F64, &[15, 2], 1));
                let indices = picker.indices(DType::I64, 15);
                let gradient = picker.backward(runtime, &table, &indices, &weights).unwrap();
                assert_gradient(&gradient, &table, &weights, |table| picker.forward(runtime, table, &indices).unwrap());
            }
        });
    }

    fn an_index_out_of_range_is_named(place) {
        for (picker, bad) in [(GATHER, -12), (GATHER, 11), (EMBEDDING, i64::MIN), (EMBEDDING, 20)] {
            let (table, slope) = (random(DType::F32, &[ROWS, 4], 0), random(DType::F32, &[3, 4], 1));
            let indices = Tensor::from_slice(&[6, 0, bad], &[3]).unwrap();
            let words = [picker.name, &format!("{bad} at position 2 is out of range")];
            on_ranks(place, 1, |runtime| assert_mentions(picker.forward(runtime, &table, &indices).unwrap_err(), &words));
            on_ranks(place, 1, |runtime| {
                assert_mentions(picker.backward(runtime, &table, &indices, &slope).unwrap_err(), &words);
            });
        }
        for bad in [-1, 7] {
            let (desc, indices) = (OpDesc::new("one_hot_v2").attr("depth", 7), Tensor::from_slice(&[6, bad], &[2]).unwrap());
            let words = format!("index {bad} at position 1 is out of range for depth 7");
            on_ranks(place, 1, |runtime| assert_refused(runtime, &desc, &[("X", &indices)], &[&words]));
        }
    }
}

#[test]
fn other_axes_and_shapes_are_refused() {
    on_ranks(ringops::Place::Cpu, 1, |runtime| {
        let (table, indices) = (random(DType::F32, &[3, 2, 2], 0), tensor(DType::I32, &[2, 2], |_| 0.0));
        let inputs = [("X", &table), ("Index", &indices)];
        assert_refused(
            runtime,
            &GATHER.desc("").attr("axis", 3),
            &[inputs[0], ("Index", &scalar(DType::I32, 0.0))],
            &["`axis` names axis 3"],
        );
        assert_refused(runtime, &GATHER.desc(""), &inputs, &["Index is int32[2, 2]", "1-D"]);
        assert_mentions(GATHER.forward(runtime, &table, &table).unwrap_err(), &["Index is float32", "int64"]);
        assert_mentions(
            EMBEDDING.forward(runtime, &table, &indices).unwrap_err(),
            &["W is float32[3, 2, 2]", "2-D"],
        );
    });
}
