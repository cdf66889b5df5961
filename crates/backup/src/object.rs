//! The bytes of one object: a preamble, a header, and blocks that can each be read alone.
//!
//! This is a stored format. The header lists each block's digest, so its own digest covers the object.

use std::io::Read;
use std::sync::Arc;

use bytes::Bytes;
use object_store::PutPayload;
use object_store::path::Path;
use prost::Message;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::format::{Block, Digest, Entry, KeySpan};
use crate::layout::{Folder, Name};
use crate::{Error, Keys, Result, Store};

const MAGIC: &[u8; 10] = b"etcdetcetc";
const VERSION: u8 = 1;
/// The magic, the version, whether it is encrypted, and the header's length.
const FIELDS: usize = MAGIC.len() + 2 + size_of::<u32>();
/// Those fields, and the digest of them and the header.
const PREAMBLE: usize = FIELDS + size_of::<Digest>();
/// Most headers fit in the first read.
const FIRST_READ: u64 = 4096;
/// A tenant is read in whole blocks, and smaller ones would compress less.
const BLOCK_BYTES: usize = 128 << 10;
/// Above any header and any key that etcd can hold.
const MAX_UNPACKED_BYTES: u64 = 256 << 20;
const COMPRESSION_LEVEL: i32 = 1;

#[derive(Serialize, Deserialize)]
struct Header<T> {
    /// Its chain and its name there, so that one object cannot pass for another.
    name: String,
    blocks: Vec<BlockInfo>,
    #[serde(flatten)]
    body: T,
}

#[derive(Serialize, Deserialize)]
struct BlockInfo {
    #[serde(flatten)]
    span: KeySpan,
    length: u32,
    digest: Digest,
}

/// An object whose header has been read and checked.
pub(crate) struct Object<T> {
    pub body: T,
    pub digest: Digest,
    pub blocks: Vec<BlockRef>,
}

/// Where a block is.
#[derive(Clone)]
pub(crate) struct BlockRef {
    pub path: Arc<Path>,
    pub offset: u64,
    pub length: u32,
    pub span: KeySpan,
    digest: Digest,
    is_encrypted: bool,
}

fn full_name(folder: &Folder, name: &Name) -> String {
    format!("{}/{name}", folder.chain)
}

fn pack(keys: &Keys, plain: &[u8]) -> Result<(Vec<u8>, u32)> {
    let failed =
        |error: &dyn std::error::Error| Error::Invalid(format!("cannot compress: {error}"));
    let packed = zstd::bulk::compress(plain, COMPRESSION_LEVEL).map_err(|error| failed(&error))?;
    let mut packed = keys.encrypt(packed)?;
    packed.shrink_to_fit();
    let length = packed.len().try_into().map_err(|error| failed(&error))?;
    Ok((packed, length))
}

fn unpack(keys: Option<&Keys>, packed: &[u8]) -> std::result::Result<Vec<u8>, &'static str> {
    let decrypted = keys.map(|keys| keys.decrypt(packed)).transpose()?;
    let mut plain = Vec::new();
    zstd::Decoder::with_buffer(decrypted.as_deref().unwrap_or(packed))
        .and_then(|decoder| decoder.take(MAX_UNPACKED_BYTES).read_to_end(&mut plain))
        .map_err(|_| "cannot be decompressed")?;
    Ok(plain)
}

/// `entries` are sorted by key. It yields after each block, since an object takes many milliseconds.
pub(crate) async fn encode(
    keys: &Keys,
    (folder, name): (&Folder, &Name),
    body: impl Serialize,
    entries: Vec<Entry>,
) -> Result<(PutPayload, Digest)> {
    let (mut blocks, mut contents) = (Vec::new(), Vec::new());
    let mut entries = entries.into_iter().peekable();
    while entries.peek().is_some() {
        let (mut block, mut bytes) = (Block::default(), 0);
        while let Some(entry) = entries.next_if(|_| bytes < BLOCK_BYTES) {
            bytes += entry.weight();
            block.entries.push(entry);
        }
        let (packed, length) = pack(keys, &block.encode_to_vec())?;
        let (span, digest) = (KeySpan::of(&block.entries), Digest::of(&[&packed]));
        blocks.push(BlockInfo { span, length, digest });
        contents.push(Bytes::from(packed));
        tokio::task::yield_now().await;
    }
    let header = serde_json::to_vec(&Header { name: full_name(folder, name), blocks, body });
    let (header, length) = pack(keys, &header.map_err(|it| Error::Invalid(it.to_string()))?)?;
    let fields = [&MAGIC[..], &[VERSION, keys.encrypts().into()], &length.to_be_bytes()].concat();
    let digest = Digest::of(&[&fields, &header]);
    let start = Bytes::from([&fields, &digest.0[..], &header].concat());
    Ok(([start].into_iter().chain(contents).collect(), digest))
}

impl Store {
    /// Reads an object's header, and checks it and the object's size. `None` if there is no such object.
    pub(crate) async fn find<T: DeserializeOwned>(
        &self,
        folder: &Folder,
        name: Name,
    ) -> Result<Option<Object<T>>> {
        let path = Arc::new(folder.path_of(&name));
        let damaged = |fault: &str| Error::damaged(&path, fault);
        let Some((start, size)) = self.read(&path, 0..FIRST_READ).await? else { return Ok(None) };
        let (preamble, rest) =
            start.split_at_checked(PREAMBLE).ok_or_else(|| damaged("is cut short"))?;
        let (fields, stated) = preamble.split_at(FIELDS);
        let Some(&[version, encryption, a, b, c, d]) = fields.strip_prefix(MAGIC) else {
            return Err(damaged("is altered, or is no backup"));
        };
        if version != VERSION {
            return Err(damaged(&format!("has format version {version}; upgrade etcdetcetc")));
        }
        let length = u32::from_be_bytes([a, b, c, d]);
        let mut offset = PREAMBLE as u64 + u64::from(length);
        if offset > size {
            return Err(damaged("is cut short"));
        }
        let header = match rest.get(..length as usize) {
            Some(header) => start.slice_ref(header),
            None => self.read(&path, PREAMBLE as u64..offset).await?.unwrap_or_default().0,
        };
        let digest = Digest::of(&[fields, &header]);
        if digest.0 != stated {
            return Err(damaged("is altered"));
        }
        let is_encrypted = encryption != 0;
        let header = unpack(is_encrypted.then_some(&self.keys), &header).map_err(damaged)?;
        let header: Header<T> =
            serde_json::from_slice(&header).map_err(|_| damaged("has an unreadable header"))?;
        if header.name != full_name(folder, &name) {
            return Err(damaged("was written under another name"));
        }
        let mut blocks = Vec::with_capacity(header.blocks.len());
        for BlockInfo { span, length, digest } in header.blocks {
            blocks.push(BlockRef {
                path: Arc::clone(&path),
                offset,
                length,
                span,
                digest,
                is_encrypted,
            });
            offset += u64::from(length);
        }
        if offset != size {
            return Err(damaged(if offset > size { "is cut short" } else { "is altered" }));
        }
        Ok(Some(Object { body: header.body, digest, blocks }))
    }

    /// Like [`Store::find`], for an object that has to exist. `digest` is what another object says of it.
    pub(crate) async fn get<T: DeserializeOwned>(
        &self,
        folder: &Folder,
        name: Name,
        digest: Option<Digest>,
    ) -> Result<Object<T>> {
        let damaged = |fault| Error::damaged(folder.path_of(&name), fault);
        let object = self.find(folder, name).await?.ok_or_else(|| damaged("is missing"))?;
        match digest {
            Some(digest) if digest != object.digest => Err(damaged("has been replaced")),
            _ => Ok(object),
        }
    }
}

impl BlockRef {
    pub fn decode(&self, keys: &Keys, packed: &[u8]) -> Result<Vec<Entry>> {
        let damaged = |fault| Error::damaged(&self.path, fault);
        if Digest::of(&[packed]) != self.digest {
            return Err(damaged("is altered"));
        }
        let plain = unpack(self.is_encrypted.then_some(keys), packed).map_err(damaged)?;
        Ok(Block::decode(&*plain).map_err(|_| damaged("has an unreadable block"))?.entries)
    }
}
