//! Writes a GGUF file's header.

use byteorder::{LE, WriteBytesExt};

use super::gguf::Tensor;

/// With the kind of its value, as GGUF numbers them.
pub struct NewKey<'a> {
    pub name: &'a str,
    pub kind: u32,
    pub value: Vec<u8>,
}

pub fn text_bytes(text: &str) -> Vec<u8> {
    [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat()
}

/// It ends where the weights start, from where the offsets of `tensors` count.
pub fn new_header(keys: &[NewKey], tensors: &[Tensor], alignment: u64) -> std::io::Result<Vec<u8>> {
    let mut header = b"GGUF\x03\0\0\0".to_vec();
    header.write_u64::<LE>(tensors.len() as u64)?;
    header.write_u64::<LE>(keys.len() as u64)?;
    for NewKey { name, kind, value } in keys {
        header.extend(text_bytes(name));
        header.write_u32::<LE>(*kind)?;
        header.extend(value);
    }
    for Tensor { name, dimensions, type_id, offset } in tensors {
        header.extend(text_bytes(name));
        header.write_u32::<LE>(dimensions.len() as u32)?;
        dimensions.iter().try_for_each(|length| header.write_u64::<LE>(*length))?;
        header.write_u32::<LE>(*type_id)?;
        header.write_u64::<LE>(*offset)?;
    }
    header.resize((header.len() as u64).next_multiple_of(alignment) as usize, 0);
    Ok(header)
}
