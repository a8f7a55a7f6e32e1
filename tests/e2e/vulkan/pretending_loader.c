/* Stands in for the Vulkan loader. It passes every call on to the one at $REAL_LOADER, and pretends
 * what $PRETEND names: a fault; that a software driver is a GPU, which gets the fast paths; or that
 * a GPU has "no dots" or "no matrices". It may name several. */
#define VK_NO_PROTOTYPES
#include <dlfcn.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <vulkan/vulkan_core.h>

#define EXPORTED __attribute__((visibility("default")))

static PFN_vkGetPhysicalDeviceFeatures2 real_features;
static PFN_vkGetPhysicalDeviceProperties2 real_properties;
static PFN_vkGetPhysicalDeviceMemoryProperties2 real_memory;
static PFN_vkCreateShaderModule real_module;
static PFN_vkWaitForFences real_wait;
static PFN_vkCreateInstance real_instance;

static void *real(const char *name)
{
    return dlsym(dlopen(getenv("REAL_LOADER"), RTLD_NOW), name);
}

static bool pretends(const char *name)
{
    return strstr(getenv("PRETEND"), name) != NULL;
}

static void describe_gpu(VkPhysicalDevice device, VkPhysicalDeviceProperties2 *properties)
{
    real_properties(device, properties);
    if (pretends("gpu"))
        properties->properties.deviceType = VK_PHYSICAL_DEVICE_TYPE_VIRTUAL_GPU;
    for (VkBaseOutStructure *part = properties->pNext; part; part = part->pNext)
        if (part->sType == VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_3_PROPERTIES)
            ((VkPhysicalDeviceVulkan13Properties *)part)
                ->integerDotProduct4x8BitPackedSignedAccelerated = !pretends("no dots");
}

static VkResult list_no_matrices(VkPhysicalDevice device, uint32_t *count, void *shapes)
{
    (void)device, (void)shapes;
    *count = 0;
    return VK_SUCCESS;
}

/* lavapipe takes minutes to compile a shader with cooperative matrices, and a second if its loops
 * are not unrolled. In matmul.comp it is enough to roll the first loop of add_step(). An
 * instruction of SPIR-V starts with its length and its number. */
static VkResult roll_loops(VkDevice device, const VkShaderModuleCreateInfo *info,
                           const VkAllocationCallbacks *allocator, VkShaderModule *out)
{
    enum { HEADER_WORDS = 5, OP_NAME = 5, OP_CAPABILITY = 17, OP_FUNCTION = 54 };
    enum { OP_LOOP_MERGE = 246, COOPERATIVE_MATRIX = 6022, DONT_UNROLL = 2 };
    uint32_t *code = memcpy(malloc(info->codeSize), info->pCode, info->codeSize);
    uint32_t add_step = 0;
    bool cooperative = false, next = false;
    for (uint32_t *at = code + HEADER_WORDS; at < code + info->codeSize / 4; at += *at >> 16) {
        const uint16_t op = (uint16_t)*at;
        if (op == OP_NAME && strcmp((const char *)(at + 2), "add_step(u1;") == 0)
            add_step = at[1];
        cooperative |= op == OP_CAPABILITY && at[1] == COOPERATIVE_MATRIX;
        next |= op == OP_FUNCTION && at[2] == add_step;
        if (op == OP_LOOP_MERGE && (cooperative || next)) {
            at[3] = DONT_UNROLL;
            next = false;
        }
    }
    VkShaderModuleCreateInfo rolled = *info;
    rolled.pCode = code;
    const VkResult result = real_module(device, &rolled, allocator, out);
    free(code);
    return result;
}

static void hide_addresses(VkPhysicalDevice device, VkPhysicalDeviceFeatures2 *features)
{
    real_features(device, features);
    for (VkBaseOutStructure *part = features->pNext; part; part = part->pNext)
        if (part->sType == VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_FEATURES)
            ((VkPhysicalDeviceVulkan12Features *)part)->bufferDeviceAddress = VK_FALSE;
}

static void shrink_budgets(VkPhysicalDevice device, VkPhysicalDeviceMemoryProperties2 *memory)
{
    real_memory(device, memory);
    VkPhysicalDeviceMemoryBudgetPropertiesEXT *budget = memory->pNext;
    for (uint32_t i = 0; i < memory->memoryProperties.memoryHeapCount; i++)
        budget->heapBudget[i] = budget->heapUsage[i] + (1 << 20);
}

static VkResult refuse_memory(VkDevice device, const VkMemoryAllocateInfo *info,
                              const VkAllocationCallbacks *allocator, VkDeviceMemory *out)
{
    (void)device, (void)info, (void)allocator, (void)out;
    return VK_ERROR_OUT_OF_DEVICE_MEMORY;
}

/* Late enough for the model to have been loaded. */
static VkResult lose_device(VkDevice device, uint32_t count, const VkFence *fences, VkBool32 all,
                            uint64_t timeout)
{
    enum { GOOD_WAITS = 8 };
    static int waits;
    const VkResult result = real_wait(device, count, fences, all, timeout);
    return waits++ < GOOD_WAITS ? result : VK_ERROR_DEVICE_LOST;
}

/* NVIDIA's driver is no longer found after 30 instances. This one always allows just one. */
static VkResult start_once(const VkInstanceCreateInfo *info, const VkAllocationCallbacks *allocator,
                           VkInstance *out)
{
    static int instances;
    return instances++ ? VK_ERROR_INCOMPATIBLE_DRIVER : real_instance(info, allocator, out);
}

EXPORTED PFN_vkVoidFunction vkGetInstanceProcAddr(VkInstance instance, const char *name)
{
    const PFN_vkVoidFunction found = ((PFN_vkGetInstanceProcAddr)real(__func__))(instance, name);
    if (strcmp(name, __func__) == 0)
        return (PFN_vkVoidFunction)vkGetInstanceProcAddr;
    if (strcmp(name, "vkCreateInstance") == 0) {
        real_instance = (PFN_vkCreateInstance)found;
        return (PFN_vkVoidFunction)start_once;
    }
    if ((pretends("gpu") || pretends("no dots")) &&
        strcmp(name, "vkGetPhysicalDeviceProperties2") == 0) {
        real_properties = (PFN_vkGetPhysicalDeviceProperties2)found;
        return (PFN_vkVoidFunction)describe_gpu;
    }
    if (pretends("gpu") && strcmp(name, "vkCreateShaderModule") == 0) {
        real_module = (PFN_vkCreateShaderModule)found;
        return (PFN_vkVoidFunction)roll_loops;
    }
    if (pretends("no matrices") &&
        strcmp(name, "vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR") == 0)
        return (PFN_vkVoidFunction)list_no_matrices;
    if (pretends("no addresses") && strcmp(name, "vkGetPhysicalDeviceFeatures2") == 0) {
        real_features = (PFN_vkGetPhysicalDeviceFeatures2)found;
        return (PFN_vkVoidFunction)hide_addresses;
    }
    if (pretends("small") && strcmp(name, "vkGetPhysicalDeviceMemoryProperties2") == 0) {
        real_memory = (PFN_vkGetPhysicalDeviceMemoryProperties2)found;
        return (PFN_vkVoidFunction)shrink_budgets;
    }
    if (pretends("no memory") && strcmp(name, "vkAllocateMemory") == 0)
        return (PFN_vkVoidFunction)refuse_memory;
    if (pretends("lost") && strcmp(name, "vkWaitForFences") == 0) {
        real_wait = (PFN_vkWaitForFences)found;
        return (PFN_vkVoidFunction)lose_device;
    }
    return found;
}

EXPORTED VkResult vkEnumerateInstanceExtensionProperties(const char *layer, uint32_t *count,
                                                         VkExtensionProperties *out)
{
    return ((PFN_vkEnumerateInstanceExtensionProperties)real(__func__))(layer, count, out);
}
