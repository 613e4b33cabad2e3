//! Passes a block's pages to another process of the same user, as file descriptors over a Unix socket.
//!
//! They are exported only when asked for, and one at a time, since a large tensor has more pages than a process may
//! have open files.

use std::{
    io::{self, IoSlice, IoSliceMut, Read, Write},
    mem::MaybeUninit,
    os::{
        fd::{AsFd, OwnedFd},
        linux::net::SocketAddrExt,
        unix::net::{SocketAddr, UnixListener, UnixStream},
    },
    thread,
    time::Duration,
};

use elbowroom_core::{Fault, Page, Share};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage, SendFlags,
    recvmsg, sendmsg, sockopt::socket_peercred,
};

/// The sender answers from a thread that needs only its allocator's lock, so silence means that it is stopped or gone.
const PATIENCE: Duration = Duration::from_secs(120);
/// In place of a size: the rest of the stream is the reason.
const REFUSED: u64 = u64::MAX;

/// The sender's blocks.
pub trait SharedBlocks: Send + Sync {
    fn pages(&self, share: Share) -> Result<Vec<Page>, Fault>;

    fn export(&self, share: Share, page: Page) -> Result<OwnedFd, Fault>;
}

/// Answers requests at `name` for as long as the process lives.
pub fn serve_blocks(name: &str, blocks: &'static dyn SharedBlocks) -> io::Result<()> {
    let listener = UnixListener::bind_addr(&SocketAddr::from_abstract_name(name)?)?;
    let serve = move || {
        loop {
            match listener.accept() {
                // A thread each, so that a receiver that has been stopped holds up no other.
                Ok((stream, _)) => drop(thread::Builder::new().spawn(move || answer(&stream, blocks))),
                Err(_) => thread::sleep(Duration::from_millis(100)),
            }
        }
    };
    thread::Builder::new().name("elbowroom sharing".into()).spawn(serve).map(drop)
}

fn answer(mut stream: &UnixStream, blocks: &dyn SharedBlocks) -> io::Result<()> {
    check_same_user(stream)?;
    let share = Share { address: read_number(stream)?, serial: read_number(stream)? };
    let send_all = || {
        let pages = blocks.pages(share).map_err(io::Error::other)?;
        send(stream, pages.iter().map(|page| page.bytes).sum(), None)?;
        for page in pages {
            send(stream, page.bytes, Some(blocks.export(share, page).map_err(io::Error::other)?))?;
            // The kernel bounds the descriptors in flight.
            read_number(stream)?;
        }
        io::Result::Ok(())
    };
    send_all().or_else(|error| {
        send(stream, REFUSED, None)?;
        stream.write_all(error.to_string().as_bytes())
    })
}

/// One block's pages as they arrive, each with its size.
pub struct IncomingBlock {
    stream: UnixStream,
    pub bytes: u64,
    left: u64,
}

impl IncomingBlock {
    pub fn request(name: &str, share: Share) -> io::Result<Self> {
        let stream = UnixStream::connect_addr(&SocketAddr::from_abstract_name(name)?)
            .map_err(|_| io::Error::other("the process that sent it has ended. Keep that process running"))?;
        check_same_user(&stream)?;
        send(&stream, share.address, None)?;
        send(&stream, share.serial, None)?;
        let (bytes, _) = receive(&stream)?;
        Ok(Self { stream, bytes, left: bytes })
    }

    pub fn next_page(&mut self) -> io::Result<Option<(OwnedFd, u64)>> {
        if self.left == 0 {
            return Ok(None);
        }
        let (bytes, descriptor) = receive(&self.stream)?;
        let descriptor = descriptor.ok_or_else(|| io::Error::other("too many files are open. Raise `ulimit -n`"))?;
        self.left = self.left.checked_sub(bytes).ok_or(io::ErrorKind::InvalidData)?;
        send(&self.stream, bytes, None)?;
        Ok(Some((descriptor, bytes)))
    }
}

/// An abstract socket has no permissions of its own.
fn check_same_user(stream: &UnixStream) -> io::Result<()> {
    if socket_peercred(stream)?.uid != rustix::process::geteuid() {
        return Err(io::Error::other("the process that sent it belongs to another user"));
    }
    stream.set_read_timeout(Some(PATIENCE))
}

fn send(stream: &UnixStream, number: u64, descriptor: Option<OwnedFd>) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    let descriptors = descriptor.as_ref().map(AsFd::as_fd);
    if descriptors.is_some() {
        control.push(SendAncillaryMessage::ScmRights(descriptors.as_slice()));
    }
    let word = number.to_ne_bytes();
    rustix::io::retry_on_intr(|| sendmsg(stream, &[IoSlice::new(&word)], &mut control, SendFlags::NOSIGNAL))?;
    Ok(())
}

fn receive(mut stream: &UnixStream) -> io::Result<(u64, Option<OwnedFd>)> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let (mut control, mut word) = (RecvAncillaryBuffer::new(&mut space), [0; 8]);
    let flags = RecvFlags::CMSG_CLOEXEC;
    let read = rustix::io::retry_on_intr(|| recvmsg(stream, &mut [IoSliceMut::new(&mut word)], &mut control, flags));
    if !read.is_ok_and(|message| message.bytes == word.len()) {
        return Err(io::Error::other("the process that sent it does not answer. Keep that process running"));
    }
    let descriptor = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
        _ => None,
    });
    match u64::from_ne_bytes(word) {
        REFUSED => Err(io::Error::other(io::read_to_string(&mut stream)?)),
        number => Ok((number, descriptor)),
    }
}

fn read_number(mut stream: &UnixStream) -> io::Result<u64> {
    let mut word = [0; 8];
    stream.read_exact(&mut word).map(|()| u64::from_ne_bytes(word))
}

#[cfg(test)]
mod tests {
    use std::fs::File;

    use elbowroom_core::Tier;

    use super::*;

    /// A block has as many pages as its address says. Each is a file of its own size, and serial 0 is freed.
    struct Files;

    impl SharedBlocks for Files {
        fn pages(&self, share: Share) -> Result<Vec<Page>, Fault> {
            let pages = (1..=share.address).map(|bytes| Page { handle: 0, bytes, tier: Tier::Device });
            if share.serial == 0 { Err(Fault::Failed("freed".into())) } else { Ok(pages.collect()) }
        }

        fn export(&self, share: Share, page: Page) -> Result<OwnedFd, Fault> {
            let file = tempfile::tempfile().unwrap();
            file.set_len(page.bytes).unwrap();
            if page.bytes == share.serial { Err(Fault::Failed("freed meanwhile".into())) } else { Ok(file.into()) }
        }
    }

    #[test]
    fn pages_arrive_in_order_and_a_refusal_gives_its_reason() {
        let name = format!("elbowroom-test-{}", std::process::id());
        let request = |address, serial| IncomingBlock::request(&name, Share { address, serial });
        assert!(request(1, 9).err().unwrap().to_string().contains("has ended"));
        serve_blocks(&name, &Files).unwrap();

        let mut stalled = request(3, 2).unwrap();
        let mut incoming = request(2000, 9999).unwrap();
        assert_eq!(incoming.bytes, (1..=2000).sum());
        for expected in 1..=2000 {
            let (descriptor, bytes) = incoming.next_page().unwrap().unwrap();
            assert_eq!((File::from(descriptor).metadata().unwrap().len(), bytes), (expected, expected));
        }
        assert!(incoming.next_page().unwrap().is_none());

        assert_eq!(request(1, 0).err().unwrap().to_string(), "freed");
        stalled.next_page().unwrap();
        assert_eq!(stalled.next_page().unwrap_err().to_string(), "freed meanwhile");
    }
}
