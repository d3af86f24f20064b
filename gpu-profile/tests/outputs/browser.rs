//! Drives a headless Chromium through its DevTools protocol, over a pipe.

use std::io::{BufRead, BufReader, Write};
use std::path::PathBuf;
use std::process::{Child, ChildStdin, Command, Stdio};
use std::sync::mpsc::{Receiver, channel};
use std::sync::{LazyLock, Mutex, MutexGuard};
use std::time::Duration;

use serde_json::{Value, json};
use tempfile::TempDir;

/// Only for a browser that hangs. A busy machine must not reach it.
const PATIENCE: Duration = Duration::from_secs(120);

pub fn program() -> Option<PathBuf> {
    let path = std::env::var_os("PATH").filter(|_| cfg!(unix))?;
    std::env::split_paths(&path)
        .flat_map(|folder| ["chromium", "chromium-browser"].map(|name| folder.join(name)))
        .find(|program| program.is_file())
}

/// It ends when its pipe closes, which is when the tests do.
struct Browser {
    _process: Child,
    commands: ChildStdin,
    messages: Receiver<Value>,
    sent: u64,
    /// Of its one tab, once that is open.
    session: Option<Value>,
}

/// One for all tests, since starting it takes longer than they do.
static BROWSER: LazyLock<Mutex<Browser>> = LazyLock::new(|| {
    // The protocol runs on descriptors 3 and 4. As root Chromium does not start with its sandbox.
    let script = r#"
        [ "$(id -u)" = 0 ] && set -- "$@" --no-sandbox
        data=$(mktemp -d)
        "$@" --user-data-dir="$data" 3<&0 4>&1 </dev/null >/dev/null
        rm -rf "$data""#;
    let mut process = Command::new("sh")
        .args(["-c", script, "sh"])
        .arg(program().expect("chromium is not on the PATH"))
        .args([
            "--headless",
            "--remote-debugging-pipe",
            "--disable-gpu",
            "--no-first-run",
        ])
        .args([
            "--disable-background-networking",
            "--disable-component-update",
        ])
        .args([
            "--disable-sync",
            "--disable-quic",
            "--host-resolver-rules=MAP * ~NOTFOUND",
        ])
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()
        .unwrap();
    let (sender, messages) = channel();
    let replies = BufReader::new(process.stdout.take().unwrap()).split(0);
    std::thread::spawn(move || {
        replies
            .map_while(|reply| serde_json::from_slice(&reply.ok()?).ok())
            .try_for_each(|message| sender.send(message))
    });
    Mutex::new(Browser {
        commands: process.stdin.take().unwrap(),
        _process: process,
        messages,
        sent: 0,
        session: None,
    })
});

/// A test's turn with the browser's tab.
pub struct Tab {
    browser: MutexGuard<'static, Browser>,
    events: Vec<Value>,
    folder: TempDir,
}

impl Tab {
    pub fn new() -> Self {
        let mut tab = Self {
            browser: BROWSER
                .lock()
                .unwrap_or_else(|poisoned| poisoned.into_inner()),
            events: Vec::new(),
            folder: tempfile::tempdir().unwrap(),
        };
        if tab.browser.session.is_none() {
            let target = tab.call("Target.createTarget", json!({ "url": "about:blank" }));
            let attach = json!({ "targetId": target["targetId"], "flatten": true });
            tab.browser.session =
                Some(tab.call("Target.attachToTarget", attach)["sessionId"].take());
            for domain in ["Page", "Runtime", "Log", "Network"] {
                tab.call(&format!("{domain}.enable"), json!({}));
            }
        }
        tab.resize(1400);
        tab
    }

    /// A place for a file that lasts as long as the tab.
    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn resize(&mut self, width: u32) {
        let size =
            json!({ "width": width, "height": 2400, "deviceScaleFactor": 1, "mobile": false });
        self.call("Emulation.setDeviceMetricsOverride", size);
    }

    pub fn go(&mut self, url: &str) {
        self.events.clear();
        self.call("Page.navigate", json!({ "url": url }));
        while self.events("Page.loadEventFired").is_empty() {
            self.receive();
        }
    }

    /// The value of a JavaScript expression, or of the promise that it gives.
    pub fn eval(&mut self, expression: &str) -> Value {
        let request =
            json!({ "expression": expression, "returnByValue": true, "awaitPromise": true });
        let mut reply = self.call("Runtime.evaluate", request);
        assert!(
            reply["exceptionDetails"].is_null(),
            "{expression}: {reply:#}"
        );
        reply["result"]["value"].take()
    }

    pub fn call(&mut self, method: &str, params: Value) -> Value {
        self.browser.sent += 1;
        let id = self.browser.sent;
        let mut command = json!({ "id": id, "method": method, "params": params });
        if let Some(session) = &self.browser.session {
            command["sessionId"] = session.clone();
        }
        let command = format!("{command}\0");
        self.browser.commands.write_all(command.as_bytes()).unwrap();
        loop {
            if let Some(mut reply) = self.receive().filter(|reply| reply["id"] == id) {
                assert!(reply["error"].is_null(), "{method}: {reply}");
                return reply["result"].take();
            }
        }
    }

    /// The parameters of each such event since the page was opened.
    pub fn events(&self, method: &str) -> Vec<&Value> {
        let events = self.events.iter().filter(|event| event["method"] == method);
        events.map(|event| &event["params"]).collect()
    }

    /// The next message if it is a reply. An event is kept instead.
    fn receive(&mut self) -> Option<Value> {
        let message = self
            .browser
            .messages
            .recv_timeout(PATIENCE)
            .expect("chromium is silent");
        if message["method"].is_null() {
            return Some(message);
        }
        assert_ne!(
            message["method"], "Page.javascriptDialogOpening",
            "a name ran as a script"
        );
        if self.browser.session.as_ref() == message.get("sessionId") {
            self.events.push(message);
        }
        None
    }
}
