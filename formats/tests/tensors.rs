//! Reading and writing safetensors files, against the format's own library.

use std::fs;

use moeity_core::{DType, bf16};
use moeity_formats::{OutputFile, Tensor, TensorFile};
use safetensors::{Dtype, SafeTensors};

fn file(header: &str, data: &[u8]) -> Vec<u8> {
    [&(header.len() as u64).to_le_bytes(), header.as_bytes(), data].concat()
}

fn two_floats(padding: usize) -> Vec<u8> {
    let header = r#"{"x":{"dtype":"F32","shape":[1,2],"data_offsets":[0,8]}}"#;
    file(&format!("{header}{:padding$}", ""), bytemuck::cast_slice(&[1.5_f32, -2.0]))
}

fn refusal(bytes: Vec<u8>) -> String {
    TensorFile::from_bytes("f", bytes).unwrap_err().to_string()
}

#[test]
fn the_library_reads_what_we_write() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("out");
    let odd = Tensor::new(vec![bf16::ONE; 3], &[3]);
    let (wide, empty) =
        (Tensor::new(vec![7_i64, -1], &[2, 1]), Tensor::new::<f32>(vec![], &[0, 4]));
    let tensors = [("a", &odd), ("b", &wide), ("c", &empty)];
    OutputFile::new(&path).unwrap().write_tensors(&tensors).unwrap();

    let bytes = fs::read(&path).unwrap();
    let (theirs, ours) =
        (SafeTensors::deserialize(&bytes).unwrap(), TensorFile::open(&path).unwrap());
    for ((name, tensor), dtype) in tensors.into_iter().zip([Dtype::BF16, Dtype::I64, Dtype::F32]) {
        let read = theirs.tensor(name).unwrap();
        assert_eq!(
            (read.dtype(), read.shape(), read.data()),
            (dtype, tensor.shape(), tensor.bytes())
        );
        assert_eq!(
            (read.data().as_ptr().addr() - bytes.as_ptr().addr()) % tensor.dtype().size(),
            0
        );
        assert_eq!(ours.tensor(name).unwrap(), *tensor);
    }
    assert_eq!(ours.tensor("c").unwrap().floats(), Some(vec![]));
}

#[test]
fn a_tensor_at_any_offset_is_usable() {
    for padding in 0..8 {
        let x = TensorFile::from_bytes("f", two_floats(padding)).unwrap().tensor("x").unwrap();
        assert_eq!(x.view().unwrap().host_row::<f32>(0).unwrap(), [1.5, -2.0]);
    }
}

#[test]
fn a_file_cut_anywhere_is_called_truncated() {
    let whole = two_floats(0);
    for length in 1..whole.len() {
        let message = refusal(whole[..length].to_vec());
        assert!(message.contains("truncated"), "{length}: {message}");
    }
}

#[test]
fn other_files_are_named_for_what_they_are() {
    let header = |shape: &str, end: &str| {
        format!(r#"{{"x":{{"dtype":"F32","shape":{shape},"data_offsets":[0,{end}]}}}}"#)
    };
    for (bytes, cause) in [
        (vec![], "is empty"),
        (
            b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n".to_vec(),
            "Git LFS pointer",
        ),
        (b"PK\x03\x04 and the rest".to_vec(), "torch.save"),
        (br#"{"conf":{"model_type": "mixtral"}}"#.to_vec(), "not a safetensors file"),
        ([two_floats(0), vec![0]].concat(), "its tensors end at"),
        (file(&header("[3]", "8"), &[0; 8]), "damaged"),
        (file(&header("[4294967296,4294967296]", "0"), &[]), "damaged"),
        (file(&header("[1000000000000]", "4000000000000"), &[]), "truncated"),
    ] {
        let message = refusal(bytes);
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn a_tensor_of_an_unknown_type_harms_no_other() {
    let header = r#"{"d":{"dtype":"F64","shape":[1],"data_offsets":[0,8]},
                     "x":{"dtype":"BF16","shape":[1],"data_offsets":[8,10]}}"#;
    let file = TensorFile::from_bytes("f", file(header, &[0; 10])).unwrap();
    assert_eq!(file.floats("x", &[Some(1)]).unwrap().dtype(), DType::BF16);
    let message = file.floats("d", &[None]).unwrap_err().to_string();
    assert_eq!(message, "f: `d` has type f64, expected f32 or f16 or bf16");
}

#[cfg(unix)]
#[test]
fn an_output_goes_through_a_link_and_keeps_the_permissions() {
    use std::os::unix::fs::{PermissionsExt, symlink};

    let directory = tempfile::tempdir().unwrap();
    let (target, link) = (directory.path().join("target"), directory.path().join("link"));
    fs::write(&target, "old").unwrap();
    fs::set_permissions(&target, fs::Permissions::from_mode(0o640)).unwrap();
    symlink(&target, &link).unwrap();
    let x = Tensor::new(vec![1_i32], &[1]);
    OutputFile::new(&link).unwrap().write_tensors(&[("x", &x)]).unwrap();
    assert!(link.is_symlink());
    assert_eq!(TensorFile::open(&target).unwrap().tensor("x").unwrap(), x);
    assert_eq!(fs::metadata(&target).unwrap().permissions().mode() & 0o777, 0o640);
}

#[cfg(unix)]
#[test]
fn an_output_that_is_a_pipe_is_written_and_not_replaced() {
    let directory = tempfile::tempdir().unwrap();
    let pipe = directory.path().join("pipe");
    assert!(std::process::Command::new("mkfifo").arg(&pipe).status().unwrap().success());
    assert!(TensorFile::open(&pipe).unwrap_err().to_string().contains("is a pipe"));
    let (file, x) = (OutputFile::new(&pipe).unwrap(), Tensor::new(vec![1_i32], &[1]));
    let reader = std::thread::spawn({
        let pipe = pipe.clone();
        move || fs::read(pipe).unwrap()
    });
    file.write_tensors(&[("x", &x)]).unwrap();
    assert!(!pipe.is_file());
    assert_eq!(
        TensorFile::from_bytes("f", reader.join().unwrap()).unwrap().tensor("x").unwrap(),
        x
    );
}
