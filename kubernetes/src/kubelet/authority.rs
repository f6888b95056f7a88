//! The kubelet dials a registration socket with the socket's escaped path as HTTP/2's `:authority`,
//! and the `h2` crate resets every such request. So that header is overwritten on its way in.
//!
//! This module can go once `h2` takes such an authority on a Unix socket, which 0.4.21 does not:
//! <https://github.com/hyperium/h2/pull/487>.

use std::io;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, DuplexStream};
use tokio::net::UnixStream;

const PREFACE_BYTES: usize = 24;
const HEADERS: u8 = 1;
/// Padding and priority, which move the header block and which gRPC doesn't use.
const PREFIX_FLAGS: u8 = 0x28;
/// In HPACK's static table.
const AUTHORITY: usize = 1;

/// The same connection, with a valid authority in each request.
pub fn rewritten(mut socket: UnixStream) -> DuplexStream {
    let (ours, theirs) = tokio::io::duplex(16 << 10);
    tokio::spawn(async move {
        let (from_client, mut to_client) = socket.split();
        let (mut from_server, to_server) = tokio::io::split(ours);
        tokio::select! {
            _ = relay(from_client, to_server) => {}
            _ = tokio::io::copy(&mut from_server, &mut to_client) => {}
        }
    });
    theirs
}

async fn relay(
    mut from: impl AsyncRead + Unpin,
    mut to: impl AsyncWrite + Unpin,
) -> io::Result<()> {
    let mut preface = [0; PREFACE_BYTES];
    from.read_exact(&mut preface).await?;
    to.write_all(&preface).await?;
    loop {
        let mut head = [0; 9];
        from.read_exact(&mut head).await?;
        let mut payload = vec![0; u32::from_be_bytes([0, head[0], head[1], head[2]]) as usize];
        from.read_exact(&mut payload).await?;
        if head[3] == HEADERS && head[4] & PREFIX_FLAGS == 0 {
            overwrite_authority(&mut payload);
        }
        to.write_all(&[&head[..], &payload].concat()).await?;
    }
}

/// In place, so that the frame keeps its length and later requests can refer to the same entry.
/// `None` if the block spells out no authority.
fn overwrite_authority(block: &mut [u8]) -> Option<()> {
    let mut at = 0;
    loop {
        let (index_bits, is_literal) = match block.get(at)? {
            0x80.. => (7, false),
            0x40.. => (6, true),
            0x20.. => (5, false),
            _ => (4, true),
        };
        let name = integer(block, &mut at, index_bits)?;
        // A name with no index is spelt out, before the value.
        for _ in 0..u8::from(is_literal) + u8::from(is_literal && name == 0) {
            let start = at;
            let length = integer(block, &mut at, 7)?;
            if name == AUTHORITY {
                block.get_mut(at..at + length)?.fill(b'x');
                // No longer in Huffman's code.
                block[start] &= 0x7f;
                return Some(());
            }
            at += length;
        }
    }
}

/// Reads one of HPACK's integers, which starts in the low `bits` of a byte.
fn integer(block: &[u8], at: &mut usize, bits: u8) -> Option<usize> {
    let mut next = || block.get(*at).map(|byte| usize::from(*byte)).inspect(|_| *at += 1);
    let max = (1 << bits) - 1;
    let mut value = next()? & max;
    if value < max {
        return Some(value);
    }
    for shift in [0, 7, 14] {
        let byte = next()?;
        value += (byte & 0x7f) << shift;
        if byte < 0x80 {
            return Some(value);
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_authority_changes_however_long_it_is() {
        // A table size, two indexed fields, a path and a field with a new name.
        let before = b"\x3f\xe1\x1f\x83\x86\x44\x02/\x41\x00\x01a\x01\x41";
        let block = |length: u8, filler: u8| {
            [&before[..], &[0x41, length, 3], &[filler; 130], b"\x5f\x01z"].concat()
        };
        let mut found = block(0xff, b'%');
        assert_eq!(overwrite_authority(&mut found), Some(()));
        assert_eq!(found, block(0x7f, b'x'));
        for cut in 0..before.len() + 133 {
            assert_eq!(overwrite_authority(&mut found[..cut]), None);
        }
    }

    proptest::proptest! {
        #[test]
        fn any_block_is_left_alone_or_has_one_value_overwritten(
            block in proptest::string::bytes_regex(r"(?s-u)([\x00-\x04\x0f\x3f\x41\x7f\x82\xff]|.){0,40}").unwrap(),
        ) {
            let mut found = block.clone();
            let outcome = overwrite_authority(&mut found);
            let changed = block.iter().zip(&found).filter(|(old, new)| old != new);
            // The one that is no filler is the value's length.
            assert!(changed.filter(|(_, new)| **new != b'x').count() <= 1);
            assert!(outcome.is_some() || found == block);
            let once = found.clone();
            assert_eq!((overwrite_authority(&mut found), found), (outcome, once));
        }
    }
}
