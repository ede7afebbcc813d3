//! What the driver knows of an address.

use std::ffi::c_void;

use super::node::{Role, Work};
use super::snapshot::Snapshot;
use crate::Result;
use crate::sys::{CUpointer_attribute as Attribute, Driver};

/// A live allocation of device, managed or pinned memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Region {
    /// Unique in the process, even when the address is used again.
    pub id: u64,
    pub start: u64,
    /// Whether it is a pool's or a heap's, as our buffers and cudarc's are. A library's private
    /// memory comes from `cuMemAlloc`, and so belongs to a context.
    pub is_buffer: bool,
}

impl Region {
    pub fn at(driver: &Driver, address: u64) -> Result<Option<Self>> {
        let mut attributes = [
            Attribute::CU_POINTER_ATTRIBUTE_BUFFER_ID,
            Attribute::CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
            Attribute::CU_POINTER_ATTRIBUTE_CONTEXT,
        ];
        let mut values = [0u64; 3];
        let mut outputs = values.each_mut().map(|v| (v as *mut u64).cast::<c_void>());
        // SAFETY: each of these attributes is eight bytes. An unknown address leaves them zero.
        unsafe {
            driver.cuPointerGetAttributes(3, attributes.as_mut_ptr(), outputs.as_mut_ptr(), address)
        }?;
        let [id, start, context] = values;
        let is_buffer = context == 0;
        Ok((start != 0).then_some(Self {
            id,
            start,
            is_buffer,
        }))
    }
}

impl Snapshot {
    /// The ends of copies that lie in ordinary host memory, which each launch would touch again.
    pub fn pageable_copies(&self, driver: &Driver) -> Result<Vec<(usize, Role)>> {
        let mut found = Vec::new();
        for (index, node) in self.nodes.iter().enumerate() {
            if let Work::Copy { host } = node.work {
                for (role, on_host) in [Role::Source, Role::Destination].into_iter().zip(host) {
                    let address = node.range(role).map_or(0, |range| range.start);
                    if on_host && Region::at(driver, address)?.is_none() {
                        found.push((index, role));
                    }
                }
            }
        }
        Ok(found)
    }
}
