//! A model's tensors as they are stored: safetensors, in one file or in shards.

use crate::Folder;
use anyhow::{Context, Result, bail, ensure};
use cuda_replay::{Buffer, Stream};
use memmap2::Mmap;
use safetensors::tensor::TensorInfo;
use safetensors::{Dtype, SafeTensors};
use serde::Deserialize;
use std::collections::{BTreeSet, HashMap};
use std::fs::File;
use std::path::Path;

const SINGLE: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";

/// A source of weights, by their names in transformers.
pub trait Tensors {
    /// Copies a tensor to the device as it is stored, and says how that is.
    fn upload(
        &self,
        stream: &mut Stream,
        name: &str,
        shape: &[usize],
    ) -> Result<(Dtype, Buffer<u8>)>;
}

/// The weights in a model's folder.
pub struct Checkpoint {
    shards: Vec<Mmap>,
    tensors: HashMap<String, Place>,
}

struct Place {
    shard: usize,
    /// Where the shard's header ends.
    data_start: usize,
    info: TensorInfo,
}

#[derive(Deserialize)]
struct Index {
    weight_map: HashMap<String, String>,
}

impl Checkpoint {
    /// Maps the folder's safetensors files, and checks their headers against their sizes.
    pub fn open(folder: &Folder) -> Result<Self> {
        let files = if folder.find(SINGLE)?.is_some() {
            BTreeSet::from([SINGLE.to_owned()])
        } else {
            let index: Index = folder
                .json(INDEX)?
                .with_context(|| folder.lacks(&format!("{SINGLE} or {INDEX}")))?;
            index.weight_map.into_values().collect()
        };
        let mut checkpoint = Self {
            shards: Vec::new(),
            tensors: HashMap::new(),
        };
        for file in files {
            ensure!(
                Path::new(&file).file_name() == Some(file.as_ref()),
                "{INDEX} names `{file}`, which is outside the model's folder"
            );
            let path = folder.find(&file)?.with_context(|| folder.lacks(&file))?;
            checkpoint
                .add_shard(&path)
                .with_context(|| folder.damaged(&file))?;
        }
        Ok(checkpoint)
    }

    fn add_shard(&mut self, path: &Path) -> Result<()> {
        // SAFETY: as for any mapped file, nothing may change it while the model loads.
        let bytes = unsafe { Mmap::map(&File::open(path)?) }?;
        ensure!(
            !bytes.starts_with(b"version https://git-lfs"),
            "it is a Git LFS pointer; run `git lfs pull`"
        );
        let (header, metadata) =
            SafeTensors::read_metadata(&bytes).context("it is damaged or cut short")?;
        let (shard, data_start) = (self.shards.len(), size_of::<u64>() + header);
        for (name, info) in metadata.tensors() {
            self.tensors.insert(
                name,
                Place {
                    shard,
                    data_start,
                    info: info.clone(),
                },
            );
        }
        self.shards.push(bytes);
        Ok(())
    }

    /// The type and bytes of the tensor `name`, which must have that shape.
    pub fn tensor(&self, name: &str, shape: &[usize]) -> Result<(Dtype, &[u8])> {
        let Some(Place {
            shard,
            data_start,
            info,
        }) = self.tensors.get(name)
        else {
            bail!("the weights lack {name}");
        };
        ensure!(
            info.shape == shape,
            "{name} has shape {:?}, but config.json implies {shape:?}",
            info.shape
        );
        let (start, end) = info.data_offsets;
        Ok((info.dtype, &self.shards[*shard][*data_start..][start..end]))
    }
}

impl Tensors for Checkpoint {
    fn upload(
        &self,
        stream: &mut Stream,
        name: &str,
        shape: &[usize],
    ) -> Result<(Dtype, Buffer<u8>)> {
        let (dtype, bytes) = self.tensor(name, shape)?;
        Ok((dtype, stream.upload(bytes)?))
    }
}
