//! Messages between any two processes of a job.
//!
//! A connection carries one direction, and is made when it is first needed. Sending never blocks:
//! what the socket does not take at once goes to the connection's thread. Another thread reads.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, BufReader, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::{Duration, Instant};

use crate::listener::{self, Hello, Listener};
use crate::{frame, lock};

/// The most bytes in one message.
pub const MESSAGE_BYTES: usize = (1 << 20) + 1024;

/// How many messages are kept for sessions that this process has not opened yet.
const EARLY_MESSAGES: usize = 4096;

/// Takes a session's messages, on the thread that read them.
pub trait Subscriber: Send + Sync {
    /// The next message from `process`.
    fn receive(self: Arc<Self>, process: usize, message: &[u8]);

    /// A connection with `process` has ended, or could not be made.
    fn disconnected(self: Arc<Self>, process: usize);
}

enum Outgoing {
    Frame(Vec<u8>),
    /// Dropped once all before it is written, or cannot be.
    Flush(#[expect(dead_code, reason = "held only to be dropped")] Sender<()>),
}

/// The sending end of a connection.
struct Outlet {
    to_thread: Sender<Outgoing>,
    line: Arc<Mutex<Line>>,
}

#[derive(Default)]
struct Line {
    /// The frames that the thread has been given and has not written.
    backlog: usize,
    /// The socket, non-blocking, while there is no backlog. Writing to it directly spares a message
    /// the time that a thread takes to wake.
    idle: Option<Arc<TcpStream>>,
}

impl Outlet {
    fn send(&self, mut frame: Vec<u8>) {
        let mut line = lock(&self.line);
        // The thread meets any error again, and reports it.
        let written = line
            .idle
            .as_deref()
            .and_then(|mut idle| idle.write(&frame).ok());
        frame.drain(..written.unwrap_or(0));
        if !frame.is_empty() {
            line.backlog += 1;
            line.idle = None;
            // A connection that has failed has said so already.
            let _ = self.to_thread.send(Outgoing::Frame(frame));
        }
    }
}

/// This process's connections to the others of its job. Messages belong to *sessions*, which the
/// processes number alike. Those from one process arrive in the order sent.
pub struct Mesh {
    me: usize,
    token: String,
    addresses: Vec<SocketAddr>,
    outgoing: Mutex<BTreeMap<usize, Outlet>>,
    sessions: Mutex<Sessions>,
    listener: OnceLock<Listener>,
}

#[derive(Default)]
struct Sessions {
    /// A session that has ended stays here, so that its late messages are dropped.
    open: BTreeMap<u64, Weak<dyn Subscriber>>,
    early: Vec<(u64, usize, Vec<u8>)>,
    disconnected: BTreeSet<usize>,
}

impl Mesh {
    /// `socket` is what the others reach at `addresses[me]`.
    pub(crate) fn start(
        socket: TcpListener,
        me: usize,
        addresses: Vec<SocketAddr>,
        token: &str,
    ) -> io::Result<Arc<Self>> {
        let (size, token) = (addresses.len(), token.to_owned());
        let mesh = Arc::new(Self {
            me,
            token,
            addresses,
            outgoing: Mutex::default(),
            sessions: Mutex::default(),
            listener: OnceLock::new(),
        });
        let weak = Arc::downgrade(&mesh);
        let listener = Listener::start(socket, &mesh.token, move |hello, stream| {
            if hello.size == size && hello.rank < size {
                read(&weak, hello.rank, stream);
            }
        })?;
        mesh.listener.get_or_init(|| listener);
        Ok(mesh)
    }

    /// Sends `subscriber` the messages of `session`, beginning with those that came early.
    pub fn open(&self, session: u64, subscriber: Arc<dyn Subscriber>) {
        loop {
            let mut sessions = lock(&self.sessions);
            let early: Vec<_> = sessions
                .early
                .extract_if(.., |(theirs, ..)| *theirs == session)
                .collect();
            if early.is_empty() {
                sessions.open.insert(session, Arc::downgrade(&subscriber));
                let disconnected = sessions.disconnected.clone();
                drop(sessions);
                return disconnected
                    .into_iter()
                    .for_each(|process| subscriber.clone().disconnected(process));
            }
            drop(sessions);
            early
                .into_iter()
                .for_each(|(_, process, message)| subscriber.clone().receive(process, &message));
        }
    }

    /// This process's rank in the whole job.
    pub fn rank(&self) -> usize {
        self.me
    }

    /// Sends `message`, of at most [`MESSAGE_BYTES`]. If that fails, the subscribers hear of it.
    pub fn send(self: &Arc<Self>, process: usize, session: u64, message: &[u8]) {
        let frame = frame::encode(&session, message);
        let mut outgoing = lock(&self.outgoing);
        let outlet = outgoing.entry(process).or_insert_with(|| {
            let ((to_thread, receiver), line) = (mpsc::channel(), Arc::default());
            let its_line = Arc::clone(&line);
            let (mesh, address, token) = (
                Arc::downgrade(self),
                self.addresses[process],
                self.token.clone(),
            );
            let hello = Hello {
                rank: self.me,
                size: self.addresses.len(),
            };
            // With no thread the message is lost, and the deadline names the process.
            let _ = listener::spawn(move || {
                let stream = connect(address, &token, hello);
                if stream
                    .and_then(|stream| write(stream, receiver, &its_line))
                    .is_err()
                {
                    mesh.upgrade().inspect(|mesh| mesh.disconnect(process));
                }
            });
            Outlet { to_thread, line }
        });
        outlet.send(frame);
    }

    /// The processes that this one has sent to.
    pub fn contacts(&self) -> BTreeSet<usize> {
        lock(&self.outgoing).keys().copied().collect()
    }

    /// Waits, for at most `patience`, until the system has all that was sent.
    pub fn flush(&self, patience: Duration) {
        let (flushed, all_flushed) = mpsc::channel();
        lock(&self.outgoing)
            .values()
            .for_each(|outlet| drop(outlet.to_thread.send(Outgoing::Flush(flushed.clone()))));
        drop(flushed);
        let _ = all_flushed.recv_timeout(patience);
    }

    fn dispatch(&self, process: usize, session: u64, message: &[u8]) {
        let mut sessions = lock(&self.sessions);
        if let Some(subscriber) = sessions.open.get(&session).map(Weak::upgrade) {
            drop(sessions);
            subscriber
                .into_iter()
                .for_each(|subscriber| subscriber.receive(process, message));
        } else if sessions.early.len() < EARLY_MESSAGES {
            sessions.early.push((session, process, message.to_vec()));
        }
    }

    fn disconnect(&self, process: usize) {
        let mut sessions = lock(&self.sessions);
        if sessions.disconnected.insert(process) {
            let subscribers: Vec<_> = sessions.open.values().filter_map(Weak::upgrade).collect();
            drop(sessions);
            subscribers
                .into_iter()
                .for_each(|subscriber| subscriber.disconnected(process));
        }
    }
}

impl std::fmt::Debug for Mesh {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Mesh(rank {} of {})", self.me, self.addresses.len())
    }
}

fn connect(address: SocketAddr, token: &str, hello: Hello) -> io::Result<TcpStream> {
    // The port is open before its address is known, so a refusal is final. A crowded one hangs up.
    let deadline = Instant::now() + Duration::from_secs(30);
    loop {
        match listener::dial(address, token, hello) {
            Err(error)
                if !matches!(
                    error.kind(),
                    io::ErrorKind::ConnectionRefused | io::ErrorKind::PermissionDenied
                ) && Instant::now() < deadline =>
            {
                std::thread::sleep(Duration::from_millis(50));
            }
            outcome => return outcome,
        }
    }
}

fn write(stream: TcpStream, outgoing: Receiver<Outgoing>, line: &Mutex<Line>) -> io::Result<()> {
    let stream = Arc::new(stream);
    for next in outgoing {
        if let Outgoing::Frame(frame) = next {
            stream.set_nonblocking(false)?;
            (&*stream).write_all(&frame)?;
            let mut line = lock(line);
            line.backlog -= 1;
            if line.backlog == 0 {
                stream.set_nonblocking(true)?;
                line.idle = Some(stream.clone());
            }
        }
    }
    Ok(())
}

fn read(mesh: &Weak<Mesh>, process: usize, stream: TcpStream) {
    let mut stream = BufReader::new(stream);
    loop {
        // A session's number takes at most 10 bytes.
        let frame = frame::read(&mut stream, MESSAGE_BYTES + 10).unwrap_or_default();
        let Some(mesh) = mesh.upgrade() else { return };
        match postcard::take_from_bytes(&frame) {
            Ok((session, message)) => mesh.dispatch(process, session, message),
            Err(_) => return mesh.disconnect(process),
        }
    }
}
