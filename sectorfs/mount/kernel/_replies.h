/* The functions of _hooks.c's module with which Python answers a request.
 *
 * A request is known by its address, and must get exactly one reply.
 */

static int to_request(PyObject *number, fuse_req_t *request)
{
    *request = PyLong_AsVoidPtr(number);
    return !PyErr_Occurred();
}

static PyObject *reply_error(PyObject *module, PyObject *args)
{
    fuse_req_t request;
    int code;
    if (!PyArg_ParseTuple(args, "O&i", to_request, &request, &code))
        return NULL;
    fuse_reply_err(request, code);
    Py_RETURN_NONE;
}

static PyObject *reply_lock(PyObject *module, PyObject *args)
{
    fuse_req_t request;
    int kind, pid;
    long long start, length;
    if (!PyArg_ParseTuple(args, "O&iLLi", to_request, &request, &kind, &start, &length, &pid))
        return NULL;
    struct flock lock = {.l_type = kind, .l_start = start, .l_len = length, .l_pid = pid};
    fuse_reply_lock(request, &lock);
    Py_RETURN_NONE;
}

static PyObject *reply_offset(PyObject *module, PyObject *args)
{
    fuse_req_t request;
    long long offset;
    if (!PyArg_ParseTuple(args, "O&L", to_request, &request, &offset))
        return NULL;
    fuse_reply_lseek(request, offset);
    Py_RETURN_NONE;
}

static PyObject *reply_count(PyObject *module, PyObject *args)
{
    fuse_req_t request;
    Py_ssize_t count;
    if (!PyArg_ParseTuple(args, "O&n", to_request, &request, &count))
        return NULL;
    fuse_reply_write(request, count);
    Py_RETURN_NONE;
}

static PyObject *reply_flags(PyObject *module, PyObject *args)
{
    fuse_req_t request;
    unsigned flags;
    int is_wide;
    if (!PyArg_ParseTuple(args, "O&Ii", to_request, &request, &flags, &is_wide))
        return NULL;
    struct fsxattr wide = {.fsx_xflags = (flags & FS_IMMUTABLE_FL ? FS_XFLAG_IMMUTABLE : 0) |
                                         (flags & FS_APPEND_FL ? FS_XFLAG_APPEND : 0)};
    if (is_wide)
        fuse_reply_ioctl(request, 0, &wide, sizeof wide);
    else
        fuse_reply_ioctl(request, 0, &flags, sizeof flags);
    Py_RETURN_NONE;
}

static PyObject *reply_ioctl_done(PyObject *module, PyObject *args)
{
    fuse_req_t request;
    if (!PyArg_ParseTuple(args, "O&", to_request, &request))
        return NULL;
    fuse_reply_ioctl(request, 0, NULL, 0);
    Py_RETURN_NONE;
}
