// How a program with a static CUDA runtime tells libkspy.so of its kernels. Programs are linked to these
// functions, so they must stay as they are.
#pragma once

#pragma GCC visibility push(default)
extern "C" {
void kspy_note_fatbin(void** handle, const void* wrapper);
void kspy_note_function(void** handle, const void* host_function, const char* name);
void kspy_forget_fatbin(void** handle);
}
#pragma GCC visibility pop
