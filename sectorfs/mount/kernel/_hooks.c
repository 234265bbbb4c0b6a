/* The requests, and the details of requests, that pyfuse3 does not pass on.
 *
 * This module defines the function with which pyfuse3 makes its libfuse session. Loaded globally
 * and first, it gets that call, adds its handlers to pyfuse3's, and calls the real function.
 * All handlers run on the thread of pyfuse3's loop. patches.py loads it, and lists what it relies
 * on in pyfuse3.
 */

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#define FUSE_USE_VERSION 32
#include <dlfcn.h>
#include <fuse_lowlevel.h>
#include <linux/fs.h>
#include <sys/file.h>
#include <sys/ioctl.h>

#include "_new_requests.h"
#include "_replies.h"

#define MAX_BACKGROUND 64 /* requests that no caller waits for, such as read-ahead */
#define PROBE_BUCKETS 1024
#define CLONE_DEVICE _IOR(229, 0, uint32_t) /* FUSE_DEV_IOC_CLONE, which libfuse does not export */

typedef unsigned long long u64;
enum { APPENDS = 1, WRITES_BACK = 2, DIRECT = 4 };

static PyObject *on_submit, *on_interrupt;
static PyObject *known_acls; /* the dict of cache/acls.py */
static struct fuse_lowlevel_ops stock, extended;
static int attached, device = -1;
static u64 latest_detail;
static pid_t latest_pid;
static int is_statx;     /* the request that was read last */
static int replies_statx; /* the next reply with attributes does, with this birth time */
static long long birth_time;
static int probe_watchers[PROBE_BUCKETS]; /* by inode; a collision costs only time */

/* Requests that are answered from Python, by the functions of _replies.h. */

static void submit(fuse_req_t request, const char *name, const char *format, ...)
{
    PyGILState_STATE gil = PyGILState_Ensure();
    va_list values;
    va_start(values, format);
    PyObject *arguments = Py_VaBuildValue(format, values);
    va_end(values);
    PyObject *result = PyObject_CallFunction(on_submit, "sNN", name, PyLong_FromVoidPtr(request),
                                             arguments);
    if (!result) {
        PyErr_WriteUnraisable(on_submit);
        fuse_reply_err(request, EIO);
    }
    Py_XDECREF(result);
    PyGILState_Release(gil);
}

static void interrupt(fuse_req_t request, void *unused)
{
    PyGILState_STATE gil = PyGILState_Ensure();
    PyObject *result = PyObject_CallFunction(on_interrupt, "N", PyLong_FromVoidPtr(request));
    if (!result)
        PyErr_WriteUnraisable(on_interrupt);
    Py_XDECREF(result);
    PyGILState_Release(gil);
}

static void hook_getlk(fuse_req_t request, fuse_ino_t ino, struct fuse_file_info *file,
                       struct flock *lock)
{
    submit(request, "getlk", "(KKiLL)", (u64)file->fh, (u64)file->lock_owner, lock->l_type,
           (long long)lock->l_start, (long long)lock->l_len);
}

static void submit_lock(fuse_req_t request, struct fuse_file_info *file, struct flock *lock,
                        int is_flock, int wait)
{
    /* One thread reads the requests, so an interrupt never overtakes the one that it is for. */
    fuse_req_interrupt_func(request, interrupt, NULL);
    submit(request, "setlk", "(KKiLLiNN)", (u64)file->fh, (u64)file->lock_owner, lock->l_type,
           (long long)lock->l_start, (long long)lock->l_len,
           (int)(lock->l_pid ? lock->l_pid : fuse_req_ctx(request)->pid), /* none in an unlock */
           PyBool_FromLong(is_flock), PyBool_FromLong(wait));
}

static void hook_setlk(fuse_req_t request, fuse_ino_t ino, struct fuse_file_info *file,
                       struct flock *lock, int wait)
{
    submit_lock(request, file, lock, 0, wait);
}

static void hook_flock(fuse_req_t request, fuse_ino_t ino, struct fuse_file_info *file, int how)
{
    struct flock lock = {.l_type = how & LOCK_EX ? F_WRLCK : how & LOCK_SH ? F_RDLCK : F_UNLCK};
    submit_lock(request, file, &lock, 1, !(how & LOCK_NB));
}

static void hook_fallocate(fuse_req_t request, fuse_ino_t ino, int mode, off_t start, off_t length,
                           struct fuse_file_info *file)
{
    submit(request, "fallocate", "(KiLLi)", (u64)file->fh, mode, (long long)start,
           (long long)length, (int)fuse_req_ctx(request)->pid);
}

static void hook_lseek(fuse_req_t request, fuse_ino_t ino, off_t position, int whence,
                       struct fuse_file_info *file)
{
    submit(request, "lseek", "(KLi)", (u64)file->fh, (long long)position, whence);
}

static void hook_copy_file_range(fuse_req_t request, fuse_ino_t source_ino, off_t start,
                                 struct fuse_file_info *source, fuse_ino_t target_ino,
                                 off_t position, struct fuse_file_info *target, size_t size,
                                 int flags)
{
    submit(request, "copy_file_range", "(KLKLKi)", (u64)source->fh, (long long)start,
           (u64)target->fh, (long long)position, (u64)size, (int)fuse_req_ctx(request)->pid);
}

/* Only the ioctls of lsattr and chattr exist. Each has a second form, with other bits. */
static void hook_ioctl(fuse_req_t request, fuse_ino_t ino, int command, void *address,
                       struct fuse_file_info *file, unsigned how, const void *data, size_t size,
                       size_t room)
{
    const struct fuse_ctx *caller = fuse_req_ctx(request);
    const struct fsxattr *wide = data;
    unsigned number = command, flags;
    if (number == FS_IOC_GETFLAGS || number == FS_IOC_FSGETXATTR) {
        submit(request, "get_flags", "(KIIii)", (u64)ino, caller->uid, caller->gid,
               (int)caller->pid, number == FS_IOC_FSGETXATTR);
        return;
    }
    if (number == FS_IOC_SETFLAGS && size >= sizeof flags) {
        memcpy(&flags, data, sizeof flags);
    } else if (number == FS_IOC_FSSETXATTR && size >= sizeof *wide) {
        if (wide->fsx_xflags & ~(FS_XFLAG_IMMUTABLE | FS_XFLAG_APPEND) || wide->fsx_projid) {
            fuse_reply_err(request, EOPNOTSUPP);
            return;
        }
        flags = (wide->fsx_xflags & FS_XFLAG_IMMUTABLE ? FS_IMMUTABLE_FL : 0) |
                (wide->fsx_xflags & FS_XFLAG_APPEND ? FS_APPEND_FL : 0);
    } else {
        fuse_reply_err(request, ENOTTY);
        return;
    }
    submit(request, "set_flags", "(KIIiI)", (u64)ino, caller->uid, caller->gid, (int)caller->pid,
           flags);
}

/* Requests that pyfuse3 answers. Its handler starts before the next request is read, and finds
 * what pyfuse3 drops in detail() and pid(). */

static void note(fuse_req_t request, u64 detail)
{
    latest_detail = detail;
    latest_pid = fuse_req_ctx(request)->pid;
}

static void hook_read(fuse_req_t request, fuse_ino_t ino, size_t size, off_t position,
                      struct fuse_file_info *file)
{
    note(request, file->flags & O_DIRECT ? DIRECT : 0);
    stock.read(request, ino, size, position, file);
}

static void hook_write_buf(fuse_req_t request, fuse_ino_t ino, struct fuse_bufvec *data,
                           off_t position, struct fuse_file_info *file)
{
    /* A mapped page is written back through any open handle, even one that appends. */
    int how = (file->flags & O_APPEND ? APPENDS : 0) | (file->flags & O_DIRECT ? DIRECT : 0);
    note(request, file->writepage ? WRITES_BACK : how);
    stock.write_buf(request, ino, data, position, file);
}

static void hook_flush(fuse_req_t request, fuse_ino_t ino, struct fuse_file_info *file)
{
    note(request, file->lock_owner);
    stock.flush(request, ino, file);
}

static void hook_getattr(fuse_req_t request, fuse_ino_t ino, struct fuse_file_info *file)
{
    note(request, is_statx);
    stock.getattr(request, ino, file);
}

static void hook_setattr(fuse_req_t request, fuse_ino_t ino, struct stat *attr, int fields,
                         struct fuse_file_info *file)
{
    int atime_given = (fields & FUSE_SET_ATTR_ATIME) && !(fields & FUSE_SET_ATTR_ATIME_NOW);
    int mtime_given = (fields & FUSE_SET_ATTR_MTIME) && !(fields & FUSE_SET_ATTR_MTIME_NOW);
    note(request, atime_given || mtime_given);
    stock.setattr(request, ino, attr, fields, file);
}

static void hook_setxattr(fuse_req_t request, fuse_ino_t ino, const char *name, const char *value,
                          size_t size, int flags)
{
    note(request, flags); /* pyfuse3 would check them with a second, racing request */
    stock.setxattr(request, ino, name, value, size, 0);
}

static void hook_statfs(fuse_req_t request, fuse_ino_t ino)
{
    note(request, ino); /* whose quota `df` is to show */
    stock.statfs(request, ino);
}

/* A request whose usual answer is not worth a visit to Python. */

/* Whether that field of the inode's Attr may be other than empty. */
static int may_have(fuse_ino_t ino, const char *field)
{
    PyGILState_STATE gil = PyGILState_Ensure();
    PyObject *key = PyLong_FromUnsignedLongLong(ino);
    PyObject *attr = key ? PyDict_GetItem(known_acls, key) : Py_None;
    PyObject *value = attr && attr != Py_None ? PyObject_GetAttrString(attr, field) : NULL;
    int result = value ? PyObject_IsTrue(value) : attr != NULL;
    Py_XDECREF(key);
    Py_XDECREF(value);
    PyErr_Clear();
    PyGILState_Release(gil);
    return result;
}

static void hook_getxattr(fuse_req_t request, fuse_ino_t ino, const char *name, size_t size)
{
    int is_probe = !strcmp(name, "security.capability"); /* which comes before every write */
    const char *field = is_probe                                    ? "capability"
                        : !strcmp(name, "system.posix_acl_access")  ? "acl"
                        : !strcmp(name, "system.posix_acl_default") ? "default_acl"
                                                                    : NULL;
    if (field && !may_have(ino, field)) {
        if (is_probe && probe_watchers[ino % PROBE_BUCKETS])
            submit(request, "probe", "(Ki)", (u64)ino, (int)fuse_req_ctx(request)->pid);
        else
            fuse_reply_err(request, ENODATA);
    } else if (!field && (!strncmp(name, "system.", 7) || !strcmp(name, "security.selinux")))
        fuse_reply_err(request, EOPNOTSUPP); /* after which ls does not ask again */
    else
        stock.getxattr(request, ino, name, size);
}

static void hook_init(void *userdata, struct fuse_conn_info *connection)
{
    connection->want &= ~FUSE_CAP_HANDLE_KILLPRIV;
    connection->want |= connection->capable & FUSE_CAP_CACHE_SYMLINKS;
    /* Only the file system can tell whether a default ACL takes the umask's place. */
    connection->want |= connection->capable & FUSE_CAP_DONT_MASK;
    connection->max_background = MAX_BACKGROUND;
    stock.init(userdata, connection);
}

static const struct fuse_lowlevel_ops *extend(const struct fuse_lowlevel_ops *given, size_t size)
{
    memcpy(&stock, given, size < sizeof stock ? size : sizeof stock);
    extended = stock;
    attached = on_submit && stock.init && stock.read && stock.write_buf && stock.flush &&
               stock.getattr && stock.setattr && stock.setxattr && stock.getxattr && stock.statfs;
    if (attached) {
        extended.init = hook_init;
        extended.read = hook_read;
        extended.write_buf = hook_write_buf;
        extended.flush = hook_flush;
        extended.getattr = hook_getattr;
        extended.setattr = hook_setattr;
        extended.setxattr = hook_setxattr;
        extended.getxattr = hook_getxattr;
        extended.statfs = hook_statfs;
        extended.getlk = hook_getlk;
        extended.setlk = hook_setlk;
        extended.flock = hook_flock;
        extended.fallocate = hook_fallocate;
        extended.ioctl = hook_ioctl;
        extended.lseek = hook_lseek;
        extended.copy_file_range = hook_copy_file_range;
    }
    return &extended;
}

#if FUSE_VERSION >= FUSE_MAKE_VERSION(3, 17) /* fuse_session_new is a macro for this */
struct fuse_session *fuse_session_new_versioned(struct fuse_args *args,
                                                const struct fuse_lowlevel_ops *ops, size_t size,
                                                struct libfuse_version *version, void *userdata)
{
    __typeof__(&fuse_session_new_versioned) real = dlsym(RTLD_NEXT, __func__);
    return real ? real(args, extend(ops, size), sizeof extended, version, userdata) : NULL;
}
#else
struct fuse_session *fuse_session_new(struct fuse_args *args, const struct fuse_lowlevel_ops *ops,
                                      size_t size, void *userdata)
{
    __typeof__(&fuse_session_new) real = dlsym(RTLD_NEXT, __func__);
    return real ? real(args, extend(ops, size), sizeof extended, userdata) : NULL;
}
#endif

/* A killed process takes its unread request back. If that happens after pyfuse3 has seen the device
 * readable, a blocking read would stop the whole event loop, and EAGAIN would end it. */
int fuse_session_receive_buf(struct fuse_session *session, struct fuse_buf *buffer)
{
    static __typeof__(&fuse_session_receive_buf) real;
    if (!real) {
        real = dlsym(RTLD_NEXT, __func__);
        device = fuse_session_fd(session);
        fcntl(device, F_SETFL, O_NONBLOCK);
    }
    int result = real(session, buffer);
    /* Only a long write stays in a pipe. */
    is_statx = result > 0 && !(buffer->flags & FUSE_BUF_IS_FD) && rename_request(buffer->mem);
    return result == -EAGAIN ? -EINTR : result;
}

int fuse_reply_attr(fuse_req_t request, const struct stat *attr, double seconds)
{
    static __typeof__(&fuse_reply_attr) real;
    if (replies_statx) {
        struct statx_reply reply = statx_reply_of(attr, seconds, birth_time);
        replies_statx = 0;
        return fuse_reply_buf(request, (const char *)&reply, sizeof reply);
    }
    if (!real)
        real = dlsym(RTLD_NEXT, __func__);
    return real(request, attr, seconds);
}

/* The module. */

static PyObject *attach(PyObject *module, PyObject *args)
{
    if (!PyArg_ParseTuple(args, "OOO!", &on_submit, &on_interrupt, &PyDict_Type, &known_acls))
        return NULL;
    Py_INCREF(on_submit);
    Py_INCREF(on_interrupt);
    Py_INCREF(known_acls);
    Py_RETURN_NONE;
}

static PyObject *is_attached(PyObject *module, PyObject *unused)
{
    return PyBool_FromLong(attached);
}

static PyObject *detail(PyObject *module, PyObject *unused)
{
    return PyLong_FromUnsignedLongLong(latest_detail);
}

static PyObject *pid(PyObject *module, PyObject *unused)
{
    return PyLong_FromLong(latest_pid);
}

static PyObject *join_connection(PyObject *module, PyObject *args)
{
    int fresh;
    if (!PyArg_ParseTuple(args, "i", &fresh))
        return NULL;
    if (ioctl(fresh, CLONE_DEVICE, &device))
        return PyErr_SetFromErrno(PyExc_OSError);
    Py_RETURN_NONE;
}

static PyObject *watch_probes(PyObject *module, PyObject *args)
{
    u64 ino;
    int change;
    if (!PyArg_ParseTuple(args, "Ki", &ino, &change))
        return NULL;
    probe_watchers[ino % PROBE_BUCKETS] += change;
    Py_RETURN_NONE;
}

static PyObject *add_birth_time(PyObject *module, PyObject *args)
{
    if (!PyArg_ParseTuple(args, "L", &birth_time))
        return NULL;
    replies_statx = 1;
    Py_RETURN_NONE;
}

static PyMethodDef functions[] = {
    {"attach", attach, METH_VARARGS, "Names the callbacks and the ACLs, before pyfuse3.init."},
    {"is_attached", is_attached, METH_NOARGS, "Whether pyfuse3's session has the hooks."},
    {"detail", detail, METH_NOARGS, "Of the current request. Call it before the first await."},
    {"pid", pid, METH_NOARGS, "The thread behind a request that has a detail, or 0."},
    {"join_connection", join_connection, METH_VARARGS, "Makes an open /dev/fuse the mount's too."},
    {"watch_probes", watch_probes, METH_VARARGS, "Adds 1 or -1 to an inode's watchers."},
    {"reply_error", reply_error, METH_VARARGS, "Answers with an errno, or 0 for success."},
    {"reply_lock", reply_lock, METH_VARARGS, "Answers getlk."},
    {"reply_offset", reply_offset, METH_VARARGS, "Answers lseek."},
    {"reply_count", reply_count, METH_VARARGS, "Answers copy_file_range."},
    {"reply_flags", reply_flags, METH_VARARGS, "Answers get_flags."},
    {"reply_ioctl_done", reply_ioctl_done, METH_VARARGS, "Answers set_flags."},
    {"add_birth_time", add_birth_time, METH_VARARGS, "Makes the next reply that of a statx."},
    {NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_hooks", NULL, -1, functions};

PyMODINIT_FUNC PyInit__hooks(void)
{
    return PyModule_Create(&definition);
}
