//! Which system calls a confined process can make.
//!
//! Filters stack, and the strictest answer wins. The fork server starts under a list of what is
//! allowed; each child adds refusals for what only the server needs.

#![allow(clippy::wildcard_imports, reason = "the lists name a few hundred of libc's constants")]

use std::collections::BTreeMap;
use std::io;

use libc::*;
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule,
};

use super::landlock::{Grants, Support};

#[rustfmt::skip]
const ALLOWED: &[c_long] = &[
    // Memory.
    SYS_brk, SYS_madvise, SYS_membarrier, SYS_mincore, SYS_mmap, SYS_mprotect, SYS_mremap,
    SYS_msync, SYS_munmap,
    // Open files.
    SYS_close, SYS_close_range, SYS_copy_file_range, SYS_dup, SYS_dup3, SYS_fadvise64, SYS_fcntl,
    SYS_fdatasync, SYS_flock, SYS_fstat, SYS_fstatfs, SYS_fsync, SYS_ftruncate, SYS_getdents64,
    SYS_lseek, SYS_pipe2, SYS_pread64, SYS_preadv, SYS_preadv2, SYS_pwrite64, SYS_pwritev,
    SYS_pwritev2, SYS_read, SYS_readv, SYS_sendfile, SYS_write, SYS_writev,
    // Paths, which Landlock judges.
    SYS_chdir, SYS_faccessat, SYS_faccessat2, SYS_fchdir, SYS_getcwd, SYS_linkat, SYS_mkdirat,
    SYS_mknodat, SYS_newfstatat, SYS_openat, SYS_readlinkat, SYS_renameat, SYS_renameat2,
    SYS_statfs, SYS_statx, SYS_symlinkat, SYS_truncate, SYS_umask, SYS_unlinkat,
    // Waiting and time.
    SYS_clock_getres, SYS_clock_gettime, SYS_clock_nanosleep, SYS_epoll_create1, SYS_epoll_ctl,
    SYS_epoll_pwait, SYS_eventfd2, SYS_futex, SYS_getitimer, SYS_gettimeofday, SYS_nanosleep,
    SYS_ppoll, SYS_pselect6, SYS_restart_syscall, SYS_setitimer, SYS_times,
    // Threads, processes and signals. The refusals below narrow these.
    SYS_clone, SYS_execve, SYS_exit, SYS_exit_group, SYS_kill, SYS_rseq, SYS_rt_sigaction,
    SYS_rt_sigpending, SYS_rt_sigprocmask, SYS_rt_sigreturn, SYS_rt_sigsuspend, SYS_rt_sigtimedwait,
    SYS_sched_yield, SYS_set_robust_list, SYS_set_tid_address, SYS_setpgid, SYS_setsid,
    SYS_sigaltstack, SYS_tgkill, SYS_wait4, SYS_waitid,
    // Facts about itself and the machine.
    SYS_getcpu, SYS_getegid, SYS_geteuid, SYS_getgid, SYS_getgroups, SYS_getpid, SYS_getppid,
    SYS_getrandom, SYS_getresgid, SYS_getresuid, SYS_getrusage, SYS_gettid, SYS_getuid,
    SYS_sched_get_priority_max, SYS_sched_get_priority_min, SYS_sched_getaffinity, SYS_sysinfo,
    SYS_uname,
    // Sockets. The refusals below decide which can be made.
    SYS_accept, SYS_accept4, SYS_bind, SYS_connect, SYS_getpeername, SYS_getsockname,
    SYS_getsockopt, SYS_listen, SYS_recvfrom, SYS_recvmmsg, SYS_recvmsg, SYS_sendmmsg, SYS_sendmsg,
    SYS_sendto, SYS_setsockopt, SYS_shutdown, SYS_socket, SYS_socketpair,
    SYS_landlock_add_rule, SYS_landlock_restrict_self,
];

/// Older spellings of the same, which only x86-64 has.
#[cfg(target_arch = "x86_64")]
#[rustfmt::skip]
const ALLOWED_LEGACY: &[c_long] = &[
    SYS_access, SYS_alarm, SYS_arch_prctl, SYS_dup2, SYS_epoll_wait, SYS_fork, SYS_getpgrp,
    SYS_link, SYS_lstat, SYS_mkdir, SYS_open, SYS_pause, SYS_pipe, SYS_poll, SYS_readlink,
    SYS_rename, SYS_rmdir, SYS_select, SYS_stat, SYS_symlink, SYS_time, SYS_unlink, SYS_vfork,
];
#[cfg(not(target_arch = "x86_64"))]
const ALLOWED_LEGACY: &[c_long] = &[];

/// Landlock does not judge these, so they would work on any file that the user owns.
const CHANGE_METADATA: &[c_long] = &[
    SYS_fchmod,
    SYS_fchmodat,
    SYS_fchown,
    SYS_fchownat,
    SYS_utimensat,
    #[cfg(target_arch = "x86_64")]
    SYS_chmod,
    #[cfg(target_arch = "x86_64")]
    SYS_chown,
];

/// Callers cope with "not supported" from these, and with no other refusal.
const UNSUPPORTED: &[c_long] = &[
    SYS_fallocate,
    SYS_fgetxattr,
    SYS_flistxattr,
    SYS_fsetxattr,
    SYS_getxattr,
    SYS_lgetxattr,
    SYS_listxattr,
    SYS_llistxattr,
    SYS_lsetxattr,
    SYS_setxattr,
];

/// The filters for the fork server, which its children inherit. Apply them in order.
pub(super) fn for_server(grants: &Grants, support: Support) -> io::Result<Vec<BpfProgram>> {
    const F_SETOWN_EX: c_int = 15;
    const PR_SET_VMA: c_int = 0x5356_4d41;
    const SOCKET_TYPE: c_int = 0xf;
    const NAMESPACES: [c_int; 7] = [
        CLONE_NEWCGROUP,
        CLONE_NEWIPC,
        CLONE_NEWNET,
        CLONE_NEWNS,
        CLONE_NEWPID,
        CLONE_NEWUSER,
        CLONE_NEWUTS,
    ];

    let mut refused = Rules::always(CHANGE_METADATA);
    // These would send signals to other processes, or block their opening of a file.
    refused.when_any(
        SYS_fcntl,
        [F_SETOWN, F_SETOWN_EX, F_SETLEASE].map(|command| vec![Is(1, command)]),
    );
    refused.when_any(
        SYS_clone,
        NAMESPACES.into_iter().chain([CLONE_PARENT]).map(|flag| vec![Masked(0, flag, flag)]),
    );
    // One end of a datagram pair could send to any named socket.
    refused.when_any(
        SYS_socketpair,
        [SOCK_DGRAM, SOCK_RAW].map(|kind| vec![Masked(1, SOCKET_TYPE, kind)]),
    );
    if grants.network {
        // Unix sockets lead to the Docker engine, the desktop session and the like.
        refused.when_any(SYS_socket, [vec![IsNot(0, AF_INET), IsNot(0, AF_INET6)]]);
    } else {
        refused.add_always(&[SYS_socket, SYS_bind, SYS_connect]);
    }
    if !support.truncation {
        let truncating = |argument| {
            [O_RDONLY, O_ACCMODE]
                .map(|mode| vec![Masked(argument, O_ACCMODE | O_TRUNC, mode | O_TRUNC)])
        };
        refused.add_always(&[SYS_truncate]);
        refused.when_any(SYS_openat, truncating(2));
        #[cfg(target_arch = "x86_64")]
        refused.when_any(SYS_open, truncating(1));
    }

    let mut allowed =
        Rules::always(&[ALLOWED, ALLOWED_LEGACY, CHANGE_METADATA, UNSUPPORTED].concat());
    for only_itself in [SYS_prlimit64, SYS_sched_setaffinity, SYS_getpgid] {
        allowed.when_any(only_itself, [vec![Is(0, 0)]]);
    }
    let requests = [TCGETS, TIOCGWINSZ, FIONBIO, FIONREAD, FIOCLEX, FIONCLEX];
    allowed.when_any(
        SYS_ioctl,
        requests.map(|request| vec![Is(1, request.try_into().unwrap_or_default())]),
    );
    let options = [
        PR_GET_NAME,
        PR_SET_NAME,
        PR_SET_VMA,
        PR_SET_PDEATHSIG,
        PR_SET_CHILD_SUBREAPER,
        PR_SET_SECCOMP,
    ];
    allowed.when_any(SYS_prctl, options.map(|option| vec![Is(0, option)]));

    Ok(vec![
        refused.answer(EPERM)?,
        Rules::always(UNSUPPORTED).answer(EOPNOTSUPP)?,
        // Last, since it also forbids the call that installs a filter. "No such call" makes libc
        // fall back, as from `clone3`, whose flags a filter cannot read, to `clone`.
        allowed.compile(SeccompAction::Errno(ENOSYS.unsigned_abs()), SeccompAction::Allow)?,
    ])
}

/// The filters that the child with this process id adds. Apply them in order.
pub(super) fn for_child(
    grants: &Grants,
    support: Support,
    pid: c_int,
) -> io::Result<Vec<BpfProgram>> {
    let mut refused = Rules::default();
    // It must die with the server, and keep its orphans where they are counted.
    refused.when_any(
        SYS_prctl,
        [PR_SET_PDEATHSIG, PR_SET_CHILD_SUBREAPER].map(|option| vec![Is(0, option)]),
    );
    if !(grants.subprocesses && support.signals) {
        refused.when_any(SYS_kill, [vec![IsNot(0, pid), IsNot(0, -pid), IsNot(0, 0)]]);
        refused.when_any(SYS_tgkill, [vec![IsNot(0, pid)]]);
    }
    if grants.subprocesses {
        // They succeed and do nothing, so that killing the process group reaches every descendant.
        return Ok(vec![
            refused.answer(EPERM)?,
            Rules::always(&[SYS_setpgid, SYS_setsid]).answer(0)?,
        ]);
    }
    refused.add_always(&[SYS_execve, SYS_setpgid, SYS_setsid]);
    #[cfg(target_arch = "x86_64")]
    refused.add_always(&[SYS_fork, SYS_vfork]);
    refused.when_any(SYS_clone, [vec![Masked(0, CLONE_THREAD, 0)]]);
    Ok(vec![refused.answer(EPERM)?])
}

/// A program as the kernel takes it.
pub(super) fn to_bytes(program: &BpfProgram) -> Vec<u8> {
    let instruction = |each: &seccompiler::sock_filter| {
        [&each.code.to_ne_bytes()[..], &[each.jt, each.jf], &each.k.to_ne_bytes()].concat()
    };
    program.iter().flat_map(instruction).collect()
}

/// A test of the argument with this index, as a C `int`.
#[derive(Clone, Copy)]
enum Test {
    Is(u8, c_int),
    IsNot(u8, c_int),
    Masked(u8, c_int, c_int),
}
use Test::{Is, IsNot, Masked};

/// A call matches if it passes all the tests of any one of its cases, or if it has no cases.
#[derive(Default)]
struct Rules(BTreeMap<c_long, Vec<Vec<Test>>>);

impl Rules {
    fn always(calls: &[c_long]) -> Self {
        let mut rules = Self::default();
        rules.add_always(calls);
        rules
    }

    fn add_always(&mut self, calls: &[c_long]) {
        self.0.extend(calls.iter().map(|&call| (call, Vec::new())));
    }

    fn when_any(&mut self, call: c_long, cases: impl IntoIterator<Item = Vec<Test>>) {
        self.0.insert(call, cases.into_iter().collect());
    }

    /// Matching calls fail with this error, and the rest go on.
    fn answer(self, errno: c_int) -> io::Result<BpfProgram> {
        self.compile(SeccompAction::Allow, SeccompAction::Errno(errno.unsigned_abs()))
    }

    fn compile(self, otherwise: SeccompAction, matched: SeccompAction) -> io::Result<BpfProgram> {
        let word = |value: c_int| u64::from(value.cast_unsigned());
        let condition = |test| {
            let (index, operator, value) = match test {
                Is(index, value) => (index, SeccompCmpOp::Eq, value),
                IsNot(index, value) => (index, SeccompCmpOp::Ne, value),
                Masked(index, mask, value) => (index, SeccompCmpOp::MaskedEq(word(mask)), value),
            };
            SeccompCondition::new(index, SeccompCmpArgLen::Dword, operator, word(value))
        };
        let rule = |tests: Vec<Test>| {
            SeccompRule::new(tests.into_iter().map(condition).collect::<Result<_, _>>()?)
        };
        let build = || {
            let calls = self.0.into_iter().map(|(call, cases)| {
                Ok((call, cases.into_iter().map(rule).collect::<Result<_, _>>()?))
            });
            let calls = calls.collect::<Result<_, seccompiler::BackendError>>()?;
            SeccompFilter::new(calls, otherwise, matched, std::env::consts::ARCH.try_into()?)?
                .try_into()
        };
        build().map_err(io::Error::other)
    }
}
